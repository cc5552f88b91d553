"""Which cache slot holds which token of which prefix."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(eq=False, slots=True)
class Node:
    token: int
    slot: int
    users: int = 0
    children: dict[int, Node] = field(default_factory=dict)


class TokenTrie:
    """At most `capacity` tokens. Those that no sequence holds are evicted, least recent first."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.evicted = 0
        self._root = Node(-1, -1)
        self._slots_used = 0
        # Each idle node and its parent. A node always comes before its parent.
        self._idle: OrderedDict[Node, Node] = OrderedDict()

    @property
    def held(self) -> int:
        return self._slots_used - len(self._idle)

    def held_prefix(self, ids: Sequence[int]) -> int:
        """How many leading ids a sequence holds already, so that they need no more room."""
        node = self._root
        for count, token in enumerate(ids):
            child = node.children.get(token)
            if child is None or not child.users:
                return count
            node = child
        return len(ids)

    def extend(self, path: list[Node], ids: Sequence[int], budget: int) -> int:
        """Grow `path` along `ids`, adding at most `budget` new nodes. Returns how many it added."""
        node, added = path[-1] if path else self._root, 0
        for position in range(len(path), len(ids)):
            token = ids[position]
            child = node.children.get(token)
            if child is None:
                if added == budget:
                    break
                child = node.children[token] = Node(token, self._free_slot())
                added += 1
            elif not child.users:
                del self._idle[child]
            child.users += 1
            path.append(node := child)
        return added

    def release(self, path: Sequence[Node]) -> None:
        for depth in reversed(range(len(path))):
            node = path[depth]
            node.users -= 1
            if not node.users:
                self._idle[node] = path[depth - 1] if depth else self._root

    def _free_slot(self) -> int:
        if self._slots_used < self.capacity:
            self._slots_used += 1
            return self._slots_used - 1
        leaf, parent = self._idle.popitem(last=False)
        del parent.children[leaf.token]
        self.evicted += 1
        return leaf.slot
