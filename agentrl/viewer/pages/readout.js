// The numbers of a token, a turn or a point of a curve, by mouse, touch or keyboard.

const [readout, rule] = ["readout", "rule"].map((id) => document.getElementById(id));
let spot = null; // the element that is being read
let spotX = 0; // and on a chart, where
let byKeyboard = false;

const readings = (chart) => JSON.parse(chart.dataset.readings);
const clamp = (value, low, high) => Math.max(low, Math.min(value, high));

function mark(name, elements) {
  for (const each of document.querySelectorAll(`.${name}`)) each.classList.remove(name);
  for (const each of elements) each.classList.add(name);
}

function readChart() {
  const { lines, points } = readings(spot);
  const distance = ([x]) => Math.abs(x - spotX);
  const [x, step, values] = points.reduce((a, b) => (distance(b) < distance(a) ? b : a));
  spotX = x;
  readout.replaceChildren(step);
  values.forEach((value, number) => {
    if (value === null) return;
    const [name, colour] = lines[number];
    const [line, swatch] = ["div", "span"].map((tag) => document.createElement(tag));
    swatch.className = `swatch c${colour}`;
    line.append(swatch, `${name}: ${value}`);
    readout.append(line);
  });
}

function place() {
  if (!spot) return;
  const box = spot.getBoundingClientRect();
  let x = box.left;
  if (!rule.hidden) {
    x = new DOMPoint(spotX, 0).matrixTransform(spot.getScreenCTM()).x;
    Object.assign(rule.style, { left: `${x}px`, top: `${box.top}px`, height: `${box.height * 0.9}px` });
  }
  readout.style.left = 0; // or it would be measured as squeezed against the edge
  const { offsetWidth: width, offsetHeight: height } = readout;
  // Clear of the glance, whose other cells are what one compares with.
  const { top, bottom } = (spot.closest("svg") ?? spot).getBoundingClientRect();
  const fitsBelow = bottom + 6 + height < innerHeight;
  readout.style.top = `${fitsBelow ? bottom + 6 : Math.max(top - 6 - height, 0)}px`;
  readout.style.left = `${clamp(x - 12, 4, document.documentElement.clientWidth - width - 4)}px`;
  readout.style.visibility = bottom < 0 || top > innerHeight ? "hidden" : "";
}

function read(element) {
  spot = element;
  readout.hidden = !spot;
  rule.hidden = !spot?.dataset.readings;
  mark("spot", spot && rule.hidden ? [spot] : []);
  if (spot?.dataset.readings) readChart();
  else if (spot) readout.textContent = spot.dataset.says;
  place();
}

function markPeers(element) {
  const state = element?.closest("[data-state]")?.dataset.state;
  mark("peer", state ? document.querySelectorAll(`[data-state="${state}"]`) : []);
}

export function refreshReadout() {
  read(spot?.isConnected && spot.matches("[data-says], [data-readings]") ? spot : null);
}

function point({ target, clientX, clientY }) {
  const found = target.closest("[data-says], [data-readings]");
  if (!found && byKeyboard) return;
  byKeyboard = false;
  if (found?.dataset.readings) {
    spotX = new DOMPoint(clientX, clientY).matrixTransform(found.getScreenCTM().inverse()).x;
  }
  if (found !== spot || found?.dataset.readings) read(found);
  markPeers(target);
}

// Up and down go to the nearest cell of the next lane, or to the start of the next reply.
function vertically(all, at, step) {
  const ahead = step > 0 ? all.slice(at + 1) : all.slice(0, at).reverse();
  const lane = all[at].closest("[data-line]");
  if (!lane) return ahead.find((each) => "stop" in each.dataset);
  const nextLane = ahead.find((each) => each.parentNode !== lane)?.parentNode;
  const gap = (each) => Math.abs(each.getBBox().x - all[at].getBBox().x);
  return ahead.filter((each) => each.parentNode === nextLane).sort((a, b) => gap(a) - gap(b))[0];
}

function walk(area, key) {
  const isChart = "readings" in area.dataset;
  const all = isChart ? readings(area).points.map(([x]) => x) : [...area.querySelectorAll("[data-says]")];
  const at = area.contains(spot) ? all.indexOf(isChart ? spotX : spot) : -1;
  const to = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: all.length - 1 }[key];
  const step = isChart ? 0 : { ArrowUp: -1, ArrowDown: 1 }[key];
  if (!all.length || (to === undefined && !step)) return false;
  const found = step && at >= 0 ? (vertically(all, at, step) ?? spot) : all[clamp(to ?? 0, 0, all.length - 1)];
  byKeyboard = true;
  if (isChart) spotX = found;
  else found.scrollIntoView({ block: "nearest", inline: "nearest" });
  read(isChart ? area : found);
  markPeers(spot);
  return true;
}

document.addEventListener("pointermove", point);
document.addEventListener("pointerdown", (event) => {
  byKeyboard = false;
  point(event);
});
document.addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (key === "Escape") read(null);
  if (event.altKey || event.ctrlKey || event.metaKey) return;
  if (!target.matches("[data-walk], [data-readings]")) return;
  if (key === "Enter" && target.contains(spot) && spot.matches("a")) location.hash = spot.getAttribute("href");
  else if (walk(target, key)) event.preventDefault();
});
document.addEventListener("focusin", ({ target }) => {
  if (spot && byKeyboard && !target.contains(spot)) read(null);
  markPeers(target.contains(spot) ? spot : target);
});
addEventListener("scroll", place, true);
addEventListener("resize", place);
