// Makes one element like another in place, so that the focus and what is scrolled or open stay.

const keyOf = (node) => (node.nodeName === "OPTION" ? `=${node.value}` : node.id);

export function morph(old, wanted) {
  if (old.isEqualNode(wanted)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    old.nodeValue = wanted.nodeValue;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (name !== "open" && !wanted.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  const keyed = new Map([...old.children].filter(keyOf).map((child) => [keyOf(child), child]));
  let next = old.firstChild;
  const dropNext = () => {
    const dropped = next;
    next = next.nextSibling;
    dropped.remove();
  };
  for (const child of [...wanted.childNodes]) {
    const match = keyOf(child) ? keyed.get(keyOf(child)) : next && !keyOf(next) && next;
    if (match?.nodeName === child.nodeName && match.parentNode === old) {
      while (next !== match) dropNext(); // moving the match would blur it
      next = next.nextSibling;
      morph(match, child);
    } else {
      old.insertBefore(child, next);
    }
    keyed.delete(keyOf(child));
  }
  while (next) dropNext();
}
