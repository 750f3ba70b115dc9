"""Follow the inputs' sizes through the graph, and tie two of them wherever a node needs them equal.

Each tie is used at once. After Concat([cache, new]) has tied two batches, all later nodes see only one.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

from trtprep.graph.ir import Node, Value
from trtprep.graph.model import Model
from trtprep.graph.order import reachable
from trtprep.options.shapes import Sum
from trtprep.passes.branches.facts import Fact, SizeFacts
from trtprep.passes.branches.formulas import Formula, unknown
from trtprep.passes.branches.size_rules import SIZE_RULES, NotKnown, broadcast_size
from trtprep.passes.loops.shape_rules import SHAPE_QUERIES
from trtprep.passes.tied_sizes.claims import Claims, Equation
from trtprep.passes.tied_sizes.needs import Need, kept_sizes, needs_of

_MOST_STEPS_BACK = 8  # through broadcasts and conds, to the sizes that a result came from


def tie_sizes(model: Model, claims: Claims) -> None:
    """Add to `claims` each tie that the model's graph needs."""
    tracker = _Tracker(model, claims)
    for node in model.graph.members:
        if node.outputs:
            tracker.follows_from_sizes(node.output)


class _Tracker(SizeFacts):
    def __init__(self, model: Model, claims: Claims) -> None:
        super().__init__(model)
        self._claims = claims
        # An empty axis is left to the samples: it would keep sizes from cancelling out of a Reshape.
        self.named = {name: unknown(name, max(claims.least(name), 1)) for name in claims.names}
        self._known_as: dict[Formula, Formula] = {}  # unknowns that have turned out to be other formulas
        self._needed_in: set[tuple[Node, bool, frozenset[Formula]]] = set()  # by one side of an If
        self._broadcasts: dict[Formula, tuple[Formula, Formula]] = {}  # the two sizes that each result comes from
        self._choices: dict[Formula, tuple[Formula, Formula]] = {}  # each result of an If, on either side
        self._record_inputs(model, claims.axes)

    def _fact(self, value: Value) -> Fact:
        sizes, entries, follows_from_sizes = super()._fact(value)
        return Fact(self._updated(sizes), self._updated(entries), follows_from_sizes)

    def _updated(self, formulas: list[Formula] | None) -> list[Formula] | None:
        return formulas and [formula.substituted(self._known_as) for formula in formulas]

    def _work_out(self, node: Node) -> None:
        with contextlib.suppress(NotKnown):
            for need in needs_of(node, self):
                self._meet(need, node)
        super()._work_out(node)
        if node.op not in SIZE_RULES and any(value.static_shape is None for value in node.outputs):
            with contextlib.suppress(NotKnown):
                for value, sizes in zip(node.outputs, kept_sizes(node, self)):
                    self._record(value, sizes, *self._facts[value][1:])

    def _work_out_if(self, node: Node) -> None:
        super()._work_out_if(node)
        for values in zip(node.outputs, *(region.results for region in node.regions.values())):
            for size, a, b in zip(*(self._fact(value).sizes or () for value in values)):
                if a != b and size.is_one_unknown:
                    self._choices[size] = a, b

    def _meet(self, need: Need, node: Node) -> None:
        a, b = (each.substituted(self._known_as) for each in need[:2])
        if a == b or a.number is not None or b.number is not None:
            return
        if need.may_broadcast and (result := broadcast_size(a, b)) not in (a, b):
            self._broadcasts[result] = a, b
        if not self._is_always_needed(a, b, node):
            return
        first, second = self._linear(a), self._linear(b)
        if first and second:
            equation = Equation(first, second, node, need.may_broadcast)
            if solved := self._claims.tie(equation):
                self._learn(self.named[solved[0]], self._formula(solved[1]))
        elif (total := first or second) and not (need.may_broadcast and self._claims.is_always_one(total)):
            # One side is a size that no rule could follow, such as that of a slice of a table.
            plain, other = (a, b) if first else (b, a)
            for size in self._behind(other):
                self._meet(Need(plain, size, may_broadcast=True), node)
            lost = broadcast_size(a, b) if need.may_broadcast else other
            # In a broadcast that side may always be 1, so only the result is known to be the other side.
            if lost.is_one_unknown and not self._linear(lost) and not node.branches():
                self._learn(lost, plain.substituted(self._known_as))

    def _behind(self, size: Formula, steps: int = _MOST_STEPS_BACK) -> list[Formula]:
        """Return the inputs' sizes that this one equals: both of a broadcast, and those that both branches give."""
        size = size.substituted(self._known_as)
        if self._linear(size):
            return [size]
        parts = self._choices.get(size) or self._broadcasts.get(size)
        if not parts or not steps:
            return []
        first, second = (self._behind(part, steps - 1) for part in parts)
        if size in self._choices:
            return [each for each in first if each in second]
        return list(dict.fromkeys(first + second))

    def _learn(self, old: Formula, new: Formula) -> None:
        self._known_as = {key: value.substituted({old: new}) for key, value in self._known_as.items()} | {old: new}

    def _linear(self, formula: Formula) -> Sum | None:
        return formula.as_sum(self.named)

    def _is_always_needed(self, a: Formula, b: Formula, node: Node) -> bool:
        """A branch may be there for the very case that two sizes are equal. Then it takes both branches to tie them."""
        for cond, side in node.branches():
            predicate = cond.inputs[0]
            if predicate.known is not None:
                if bool(predicate.known.all()) != side:
                    return False
            elif self._is_decided_by(predicate, a.unknowns | b.unknowns):
                self._needed_in.add((cond, side, frozenset({a, b})))
                if (cond, not side, frozenset({a, b})) not in self._needed_in:
                    return False
        return True

    def _is_decided_by(self, predicate: Value, unknowns: set[Formula]) -> bool:
        """May the predicate be computed from one of these sizes?"""

        def named_sizes(value: Value) -> Mapping[Formula, None] | None:
            entries = self._fact(value).entries
            found = dict.fromkeys(each for entry in entries or () for each in entry.unknowns)
            return found if entries is not None and all(map(self._linear, found)) else None

        def sources(value: Value) -> list[Value]:
            is_traced = named_sizes(value) is not None or value.op in SHAPE_QUERIES or value.static_shape is None
            return [] if is_traced else [*value.node.inputs, *value.node.region_results]

        for value in reachable([predicate], sources):
            found = named_sizes(value)
            if value.op in SHAPE_QUERIES if found is None else not unknowns.isdisjoint(found):
                return True
        return False
