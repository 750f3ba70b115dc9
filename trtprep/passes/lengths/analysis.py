"""Replace tensors whose length depends on the data with padded ones of a fixed length.

Each such tensor gets a padded "twin", built beside the model's own nodes by the rule for its op. A chain of twins
starts at an "origin", such as a Where or a non-max suppression, and ends where a result has a fixed shape again,
as a sum has. That result then replaces the model's own.

A chain is switched over only if nothing else still needs its varying length. One that does is "stuck". It stays as
it is, for a target that can run it or for the refusal.
"""

from __future__ import annotations

from collections.abc import Iterable

from trtprep.graph.ir import Graph, Node, Value
from trtprep.graph.kinds import NMS, SIZE_INPUTS
from trtprep.graph.order import operands, reachable, tidy
from trtprep.options.shapes import flag_text
from trtprep.passes.definitions import graph_pass
from trtprep.passes.editor import Editor
from trtprep.passes.lengths.arithmetic import Length
from trtprep.passes.lengths.dependence import MEASURING, Dependence, is_sized_by_contents
from trtprep.passes.lengths.first_rows import rows_kept_after
from trtprep.passes.lengths.length_rules import NOT_BY_DATA
from trtprep.passes.lengths.padded import MOST_ROWS
from trtprep.passes.lengths.set_rules import SET_RULES
from trtprep.passes.lengths.twins import NO_RULE, Twins, makes_open_length
from trtprep.passes.loops.analysis import Declined
from trtprep.passes.refusals import KEEP_A_MASK, Unsupported
from trtprep.tfbridge.shapes import ShapeError, infer_graph

_EXAMPLE_ROOM = 100  # what the advice suggests for an output whose length has no bound
_WORTH_CUTTING = 2  # a bound must be this many times the rows that are kept
_MADE_TO_SIZE = ("Range", "Fill", "Tile", "BroadcastTo")
_BOUND_IT = (
    "Give the length a bound with tf.minimum, tf.clip_by_value or the maxlen of tf.sequence_mask, or slice and pad to "
    "a fixed length before that node."
)
# An ordered set of the nodes that made a length vary. Many values share one, so none is changed once it is stored.
Origins = dict[Node, None]


@graph_pass()
def pad_varying_lengths(editor: Editor) -> bool:
    """x[mask]  becomes  a tensor of fixed length, padded at its end, and a count of its real rows.

    It repeats, since a length that one round fixes may give the next round a bound.
    """
    model = editor.model
    changed = False
    while any(map(_may_start, model.graph.walk())):
        started = _pad_in([model.graph], editor)
        if not started:  # until then, a loop or a branch may yet get inputs of a fixed length
            started = _pad_in([region for node in model.graph.walk() for region in node.regions.values()], editor)
        if not started and model.loops():
            started = _pad_in([model.graph], editor, starts_at_maps=True)
        if not started:
            break
        editor.stage.record("pad_varying_lengths", "lengths that depend on the data carried as counts", started)
        changed = True
    return changed


def _pad_in(graphs: list[Graph], editor: Editor, starts_at_maps: bool = False) -> list[str]:
    """Return the names of the origins whose chains were switched over.

    It is cheapest to compute only the rows that the model keeps. Where that fails, a length is padded to its bound.
    """
    whole_graph = editor.model.graph
    for prefers_cuts in (True, False):
        dependence = Dependence(whole_graph)
        padders = [_Padder(graph, dependence, editor, prefers_cuts) for graph in graphs]
        started = [node.name for padder in padders for node in padder.run(starts_at_maps)]
        tidy(whole_graph)
        if started:
            infer_graph(whole_graph)
        if started or not any(padder.has_cut_by_choice for padder in padders):
            break
    return started


def _may_start(node: Node) -> bool:
    return node.op in NMS or makes_open_length(node)


def _deciding_open_shape(node: Node) -> list[Value]:
    """Return the inputs whose values decide the shape of the result, unless that shape is fixed."""
    if not node.outputs or node.output.static_shape is not None:
        return []
    return [node.inputs[position] for position in SIZE_INPUTS.get(node.op, ())]


def _may_hold_sizes(value: Value) -> bool:
    """Sizes come as scalars, as shapes, and as the matrix that Pad takes."""
    return not value.is_float and (value.rank or 0) <= 2


class _Padder:
    """Builds the twins in one graph, and switches over the chains that are not stuck."""

    def __init__(self, graph: Graph, dependence: Dependence, editor: Editor, prefers_cuts: bool) -> None:
        self.graph = graph
        self.editor = editor
        self.dependence = dependence
        self.prefers_cuts = prefers_cuts
        self.has_cut_by_choice = False
        self.unbounded: Origins = {}
        self.twins = Twins(graph, dependence, editor.model)
        self.twins.build.rows_kept = self._rows_kept
        self.replacements = self.twins.replacements
        self.origins: dict[Value, Origins] = {}  # of twins, of replacements, and of the sizes computed from them
        self.stuck: dict[Node, Unsupported] = {}  # origins whose varying length something needs, and why

    def run(self, starts_at_maps: bool) -> Origins:
        """Return the origins of the chains that were switched over.

        With `starts_at_maps`, a loop whose steps write tensors of a varying length is an origin too.
        """
        for node in self.graph.nodes:
            self.dependence.update(node)
            self._visit(node, _may_start(node) or (starts_at_maps and self._writes_varying_items(node)))
            self.dependence.shaped_by_data.update(each for each in node.outputs if each in self.twins.padded)
            self.dependence.shaped_by_data.difference_update(each for each in node.outputs if each in self.replacements)
        self._note_varying_results()
        stuck = self._all_stuck_origins()
        for origin in stuck:
            # A chain that is only held back by others is given the reason of the first.
            first_reason = next(iter(self.stuck.values()))
            self._refuse(origin, self.stuck.get(origin, first_reason))
        switched: Origins = {}
        for old, new in self.replacements.items():
            if old.uses and stuck.keys().isdisjoint(self.origins[old]):
                old.replace_with(new)
                switched |= self.origins[old]
        if self.graph.owner is None:
            self._note_cut_outputs(switched)
        return switched

    def _rows_kept(self, node: Node, length: Length) -> int | None:
        """Return the room at which to cut a new twin, or None if it is to hold every entry."""
        if node.graph is not self.graph:  # it is being copied out of a branch or a map
            return None
        ceiling = length.ceiling
        has_bound = length.high <= MOST_ROWS or (ceiling is not None and ceiling.fixed is None)
        # TensorRT can do without padding if the length follows from an input that holds a few sizes.
        if not has_bound and (is_sized_by_contents(node) or self._origins_of(node.inputs)):
            # Without a guess the chain gets stuck, but following it shows where, and so what to advise.
            self.unbounded[node] = None
            return rows_kept_after(node, self.dependence) or _EXAMPLE_ROOM
        rows = rows_kept_after(node, self.dependence) if self.prefers_cuts else None
        if rows is None or length.high <= _WORTH_CUTTING * rows:
            return None
        self.has_cut_by_choice = True
        return rows

    def _refuse(self, origin: Node, why: Unsupported) -> None:
        refusals = self.editor.refusals
        refusals.not_padded[origin] = why
        # The export finds the other origins by their ONNX ops, whereas these map to ops that every target has.
        is_slice = origin.op in ("Slice", "StridedSlice") and "NonZero" in self.editor.options.target.lacks
        if (origin.op in _MADE_TO_SIZE or is_slice) and is_sized_by_contents(origin):
            refusals.not_built[origin] = why

    def _all_stuck_origins(self) -> Origins:
        """Chains that end in the same value are switched over together, so one that is stuck holds back the rest."""
        groups_of: dict[Node, list[Origins]] = {}
        for value in self.replacements:
            for origin in self.origins[value]:
                groups_of.setdefault(origin, []).append(self.origins[value])
        visited: set[int] = set()  # the groups' ids, so that a large group is read once and not once for each member

        def linked_to(origin: Node) -> list[Node]:
            linked: list[Node] = []
            for group in groups_of.get(origin, ()):
                if id(group) not in visited:
                    visited.add(id(group))
                    linked.extend(group)
            return linked

        return reachable(self.stuck, linked_to)

    def _visit(self, node: Node, may_start: bool) -> None:
        """Build the twins of a node's outputs, or note the chains that get stuck at it."""
        origins = self._origins_of(operands(node))
        reads_twin = any(value in self.twins.padded for value in operands(node))
        why = NO_RULE
        if reads_twin or may_start:
            try:
                results = self.twins.apply_rule(node)
            except Declined as declined:
                why = str(declined)
            except ShapeError as error:
                why = error.reason
            else:
                if may_start:
                    origins = origins | {node: None}
                for old, new in zip(node.outputs, results):
                    self.origins[old] = origins
                    self.twins.record(old, new, self.replacements)
                return
        # These are each the start of a chain of their own, whatever they read.
        is_start = node.op in SET_RULES or (
            node.op in _MADE_TO_SIZE and may_start and self._is_sized_by_data(node, why)
        )
        if is_start:
            origins = origins | {node: None}
        if reads_twin or is_start or self._origins_of(_deciding_open_shape(node)):
            where = f"can't be carried through node '{node.name}' ({node.op}): {why}"
            remedy = KEEP_A_MASK if self.unbounded.keys().isdisjoint(origins) else _BOUND_IT
            refusal = Unsupported(f"the length of its result depends on the data, and {where}", remedy)
            for origin in origins:
                self.stuck.setdefault(origin, refusal)
        elif origins and (node.op not in MEASURING or node.output in self.dependence.by_data):
            for value in filter(_may_hold_sizes, node.outputs):
                self.origins[value] = origins

    def _is_sized_by_data(self, node: Node, why_declined: str) -> bool:
        return why_declined != NOT_BY_DATA and is_sized_by_contents(node)

    def _writes_varying_items(self, node: Node) -> bool:
        writes = [value.node for value in node.region_results if value.op == "TensorListSetItem"]
        return any(each.inputs[2] in self.dependence.shaped_by_data for each in writes)

    def _note_cut_outputs(self, switched: Origins) -> None:
        """Say which outputs --pad-output may cut short."""
        outputs = self.editor.model.outputs
        for name in outputs if self.editor.options.padded_outputs else ():
            count = outputs.get(f"{name}_count")
            if count and count.op == "Minimum" and not switched.keys().isdisjoint(self._origins_of([count])):
                (length,), (room,) = map(self.twins.build.lengths, count.node.inputs)
                if room.fixed is not None and length.high > room.fixed:
                    self.editor.stage.notice(
                        f"'{name}' may be longer than {room.fixed}. --pad-output then cuts it, and '{name}_count' "
                        f"is {room.fixed}."
                    )

    def _origins_of(self, values: Iterable[Value]) -> Origins:
        groups = [self.origins[value] for value in values if self.origins.get(value)]
        if groups and all(group is groups[0] for group in groups):
            return groups[0]  # shared and not copied, since chains can be long
        return {origin: None for group in groups for origin in group}

    def _note_varying_results(self) -> None:
        """A chain is stuck if a twin's value is a result of the graph."""
        varying = [value for value in self.graph.results if value in self.twins.padded]
        if self.graph.owner is None:
            why = self._advice_to_pad_outputs()
        else:
            why = Unsupported(
                "the length of its result depends on the data, and it leaves a loop or a branch", KEEP_A_MASK
            )
        self.stuck = dict.fromkeys(self._origins_of(varying), why) | self.stuck

    def _advice_to_pad_outputs(self) -> Unsupported:
        varying = {name: value for name, value in self.editor.model.outputs.items() if value in self.twins.padded}
        pads = [f"{name}={self.twins.padded[value].room or _EXAMPLE_ROOM}" for name, value in varying.items()]
        flags = flag_text({"pad-output": [f"{name}=LENGTH" for name in varying]})
        is_bounded = all(self.twins.padded[value].room for value in varying.values())
        return Unsupported(
            f"the length of an output depends on the data, which {self.editor.options.target.title} can't build",
            f"For padded outputs and their counts, add {flags}."
            + ("" if is_bounded else " A longer result is cut to LENGTH, so choose one that holds your longest."),
            {"pad_output": pads},
        )
