"""Turn what an error knows into flags that might get round it. None of them has been tried yet."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from trtprep.commands.advice.attempt import Attempt
from trtprep.commands.advice.cuts import Cut, possible_cuts
from trtprep.commands.advice.sizes import fitting_shapes
from trtprep.errors import IdleFlagError, OpenSizesError
from trtprep.freeze.frozen import Frozen
from trtprep.freeze.host_ops import typed_name
from trtprep.graph.ir import Value
from trtprep.options.arguments import entries_of
from trtprep.options.shapes import format_shape
from trtprep.options.table import FLAGS, Keywords, Options

USUAL_SAMPLE_RATE = 16_000  # a WAV file states its own, and Mfcc needs it as a constant


def proposals(attempt: Attempt) -> Iterator[Keywords]:
    """Yield the attempt's keywords with one change that its error suggests, the likeliest first."""
    for changes in _changes(attempt):
        changed = {**attempt.keywords, **changes}
        yield {keyword: value for keyword, value in changed.items() if value is not None}


def _changes(attempt: Attempt) -> Iterator[Keywords]:
    error, frozen, options = attempt.error, attempt.frozen, attempt.options
    assert error
    if error.options:
        yield {keyword: _added(attempt, keyword, value) for keyword, value in error.options.items()}
    if isinstance(error, OpenSizesError) and frozen:
        for shapes in fitting_shapes(frozen.model, options):
            yield {"input": _with_inputs(attempt, {name: f"{name}={format_shape(shapes[name])}" for name in shapes})}
    if error.nodes and frozen:
        nodes = [*frozen.model.graph.walk(), *(value.node for value in frozen.model.graph.params)]
        blocked = [node for node in nodes if node.name in error.nodes and node.op != "Const"]
        for cut in possible_cuts(frozen.model, blocked) if blocked else ():
            yield _cutting(cut, attempt, frozen)
    # A flag of the user's may be about a tensor that a cut took away. Without a cut it is a slip, and theirs to mend.
    if any(each.error and each.error.nodes for each in attempt.history()):
        if isinstance(error, IdleFlagError):
            yield _without_idle_flag(error, attempt)
        if attempt.is_data_refused:
            yield _without_data(options)


def _added(attempt: Attempt, keyword: str, value: object) -> object:
    """Return a flag's new value. A repeatable flag keeps the entries that it had."""
    if not FLAGS[keyword].repeats:
        return value
    return [*entries_of(keyword, attempt.keywords).values(), *entries_of(keyword, {keyword: value}).values()]


def _with_inputs(attempt: Attempt, entries: Mapping[str, str]) -> list[str]:
    """Return the entries of --input, with these in place of any for the same tensors."""
    earlier = entries_of("input", attempt.keywords)
    kept = [text for name, text in earlier.items() if name.removesuffix(":0") not in entries]
    return [*kept, *entries.values()]


def _cutting(cut: Cut, attempt: Attempt, frozen: Frozen) -> Keywords:
    selection = frozen.selection
    changes: dict[str, object] = {}
    if cut.starts:
        starts = {typed_name(value, selection.nodes): value for value in cut.starts}
        if rates := [name for name, value in starts.items() if value.op == "DecodeWav" and value.index == 1]:
            changes["set"] = _added(attempt, "set", [f"{name}={USUAL_SAMPLE_RATE}" for name in rates])
        entries = {name: _input_entry(name, starts[name], attempt.options) for name in starts if name not in rates}
        changes["input"] = _with_inputs(attempt, entries)
    if cut.ends or len(cut.kept) < len(frozen.model.outputs):
        # The outputs that --pad-output and --state add come back with those flags, and --output does not know them.
        counts = [name for name, edge in selection.edges.items() if edge.is_count]
        kept = [name for name in cut.kept if name in selection.outputs and name not in counts]
        changes["output"] = [*kept, *(typed_name(value, selection.nodes) for value in cut.ends)]
    return changes


def _input_entry(name: str, value: Value, options: Options) -> str:
    """Return NAME=SHAPE, or NAME alone where its sizes should follow from the ranges that the user gave."""
    if value.shape is None or (None in value.shape and any(options.inputs.values())):
        return name
    return f"{name}={format_shape(value.shape)}"


def _without_idle_flag(error: IdleFlagError, attempt: Attempt) -> Keywords:
    if not FLAGS[error.keyword].repeats:
        return {error.keyword: None}
    entries = entries_of(error.keyword, attempt.keywords)
    return {error.keyword: [text for name, text in entries.items() if name not in error.names] or None}


def _without_data(options: Options) -> Keywords:
    dropped = ["data", "eval_data", "pixels", "metric", "metric_drop"]
    if options.precision == "int8":  # which is calibrated on the data
        dropped += ["precision", "calibration", "exclude_layer"]
    return dict.fromkeys(dropped)
