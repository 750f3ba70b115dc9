"""Keep sizes exact that a model computes in floats and then rounds.

Whether int(0.7 * 90) is 62 or 63 hangs on the last bit of a float64. TensorRT has no such type, and does not promise
to round a float32 division as a CPU does. So the engine computes the size in integers, as a fraction, and corrects
it wherever in the profile TensorFlow's floats come out otherwise.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from trtprep.graph.ir import Node, Value
from trtprep.graph.kinds import ops
from trtprep.graph.model import Model
from trtprep.graph.order import reachable
from trtprep.passes.definitions import rewrite
from trtprep.passes.editor import Editor
from trtprep.passes.lowerings.size_formulas import COMPARING, Element, Formula, Term
from trtprep.passes.lowerings.tracing import Size, Tensor, lowering, trace
from trtprep.passes.refusals import Unsupported
from trtprep.report.model import Check
from trtprep.tfbridge.kernels import RunError, on_cpu
from trtprep.tfbridge.shapes import shape_at
from trtprep.tfbridge.size_grid import READS_SHAPE, SizeGrid, is_small

_ROUNDING = ops("Cast Floor Ceil Round Rint FloorDiv") | COMPARING
_MOST_COMBINATIONS = 2**24  # of the sizes that one formula reads
_MOST_STEPS = 8192
_MOST_STEPS_IN_FLOAT32 = 128  # past that, the model's own few ops are the better form
_STEPS_AT_ONCE = 64  # TensorRT computes sizes with tensors of at most so many elements
_LARGEST_RESULT = 2**30


class _Corrections(NamedTuple):
    """What to add to the fraction, as a step function of one key that numbers the combinations of the variables."""

    spans: dict[Term, range]  # of the variables, in the key's order
    starts: np.ndarray  # the keys at which the correction changes
    jumps: np.ndarray  # by how much


class _Exact(NamedTuple):
    formula: Formula
    dtype: str  # wide enough for the fraction
    corrections: _Corrections
    least: float  # of its results in the profile


@rewrite("sizes that are rounded from floats computed in integers", _ROUNDING)
def round_sizes_exactly(node: Node, editor: Editor) -> Value | None:
    """int(0.7 * height)  becomes  7 * height // 10, less 1 at the heights where TensorFlow's floats fall short.

    Every combination of sizes in the profile is tried. If there are too many of those, or too many corrections,
    the node stays in float32, and the report says so.
    """
    if not _rounds_sizes(node):
        return None
    shape = node.output.static_shape or ()
    try:
        if not is_small(node.output):
            raise Unsupported("its result is long, or of an open length")
        formulas = [Formula(Element(node.output, position)) for position in range(math.prod(shape))]
        forms = [_exact_form(formula, editor) for formula in formulas]
    except Unsupported as why:
        _report_inexact(node, why.reason, editor)
        return None
    inputs = list(dict.fromkeys(element.value for each in formulas for element in each.variables.values()))

    def compute(*tensors: Tensor) -> Tensor:
        read = dict(zip(inputs, tensors))
        elements = [_compute(form, read) for form in forms]
        return tf.reshape(tf.stack(elements), shape) if shape else elements[0]

    results = trace(node, editor, compute, inputs)
    return editor.cast(results[0], node.output.dtype) if results else None


@lowering(
    "ranges of floats made from ranges of integers",
    ("Range",),
    when=lambda node: node.output.is_float and node.output.static_shape is None,
)
def count_float_ranges(node: Node, start: Tensor, limit: Tensor, step: Tensor) -> Tensor:
    """Range(start, limit, step)  becomes  start + step * range(count), with the count rounded as TensorFlow does."""
    count = tf.cast(tf.math.ceil(tf.abs((limit - start) / step)), "int32")
    return start + step * tf.cast(tf.range(count), start.dtype)


def rounds_the_batch_size(model: Model) -> bool:
    """Does the model round a float that follows from its batch size? That is exact only for the batch's range."""

    def rounded_values(model: Model) -> list[Value]:
        nodes = [node for node in model.graph.walk() if node.op in _ROUNDING or node.op == "Range"]
        return [value for node in nodes if _rounds_sizes(node) for value in node.inputs if value.known is None]

    if not rounded_values(model):
        return False
    only_batch_open, named = model.copy(), model.open_sizes()
    others = {name: sizes.opt for name, sizes in named.ranges.items() if named.position_of(name)}
    only_batch_open.set_sizes(named.pinned(others))
    for name, ranges in only_batch_open.ranges.items():
        only_batch_open.inputs[name].shape = shape_at(ranges, "fixed")
    grid = SizeGrid(only_batch_open)
    found = (grid.contents(value) for value in rounded_values(only_batch_open))
    return any(contents is not None and (contents != contents[0]).any() for contents in found)


def _rounds_sizes(node: Node) -> bool:
    """Does the node make whole numbers or bools of floats that follow from shapes and constants alone?"""
    if not node.inputs[0].is_float or (node.op == "Cast" and "int" not in node.output.dtype):
        return False

    def sources(value: Value) -> list[Value]:
        return [] if value.op in READS_SHAPE else [*value.node.inputs, *value.node.region_results]

    read = {value.op for value in reachable(node.inputs, sources)}
    return "Input" not in read and not read.isdisjoint(READS_SHAPE)


def _report_inexact(node: Node, reason: str, editor: Editor) -> None:
    if node.inputs[0].dtype == "float64":
        detail = f"'{node.name}' rounds a size in float64, which TensorRT lacks, and may be 1 off: {reason}"
        editor.stage.checks.append(Check(node.name, "structure", "unverified", detail))
    elif is_small(node.output):
        editor.stage.notice("Some sizes are rounded from float32, and are exact if TensorRT rounds as IEEE 754 says.")


def _exact_form(formula: Formula, editor: Editor) -> _Exact:
    spans = {term: _span(element, editor.once(SizeGrid)) for term, element in formula.variables.items()}
    shape = tuple(map(len, spans.values()))
    if math.prod(shape) > _MOST_COMBINATIONS:
        raise Unsupported("its sizes have too many combinations")
    given = dict(zip(spans, np.ix_(*spans.values())))
    try:
        wanted = formula.as_tensorflow(given).astype("float64")
    except RunError as error:
        raise Unsupported(f"TensorFlow fails on some sizes ({error})") from None
    with on_cpu():
        narrow, wide = (_fraction_on(formula, given, dtype) for dtype in ("int32", "int64"))
    if wide is None:
        raise Unsupported("its fraction does not fit in 64 bits")
    fits_int32 = narrow is not None and np.array_equal(narrow, wide)
    if not fits_int32 and not editor.options.target.has_int64:
        raise Unsupported("its fraction does not fit in 32 bits")
    # A division by a size of 0 has no result to keep.
    errors = np.where(np.abs(wanted) < _LARGEST_RESULT, wanted - wide, 0).astype("int32")
    corrections = _as_steps(np.broadcast_to(errors, shape), spans)
    is_float64 = any(term.dtype == "float64" for term in formula.terms)
    if len(corrections.starts) > (_MOST_STEPS if is_float64 else _MOST_STEPS_IN_FLOAT32):
        raise Unsupported("it needs too many corrections")
    return _Exact(formula, "int32" if fits_int32 else "int64", corrections, float(np.nanmin(wanted)))


def _span(element: Element, grid: SizeGrid) -> range:
    contents = grid.contents(element.value)
    if contents is None:
        raise Unsupported("the range of a size that it reads is unknown")
    values = contents.reshape(len(contents), -1)[:, element.position]
    return range(int(values.min()), int(values.max()) + 1)


def _fraction_on(formula: Formula, given: Mapping[Term, np.ndarray], dtype: str) -> np.ndarray | None:
    """Return None if one of the formula's constants does not fit the type."""
    try:
        return np.asarray(formula.in_fractions({term: tf.constant(array, dtype) for term, array in given.items()}))
    except (OverflowError, TypeError, ValueError, tf.errors.InvalidArgumentError):
        return None


def _as_steps(errors: np.ndarray, spans: dict[Term, range]) -> _Corrections:
    """`errors` has an axis for each variable. Of the orders in which it can be flattened, take the smoothest."""
    terms, found = list(spans), []
    for order in itertools.islice(itertools.permutations(range(len(terms))), 6):
        jumps = np.diff(errors.transpose(order).ravel(), prepend=0)
        starts = np.flatnonzero(jumps)
        found.append(_Corrections({terms[axis]: spans[terms[axis]] for axis in order}, starts, jumps[starts]))
    return min(found, key=lambda each: len(each.starts))


def _compute(form: _Exact, read: Mapping[Value, Tensor]) -> Tensor:
    """Return one element as an int32 scalar."""
    given = {}
    for term, (value, position) in form.formula.variables.items():
        given[term] = tf.gather(tf.reshape(read[value], [-1]), position) if value.rank else read[value]
    fraction = form.formula.in_fractions({term: tf.cast(each, form.dtype) for term, each in given.items()})
    spans, starts, jumps = form.corrections
    key: Size = 0
    for term, span in spans.items():
        key = key * len(span) + tf.cast(given[term], "int32") - span.start
    parts = []
    for first in range(0, len(starts), _STEPS_AT_ONCE):
        chunk = slice(first, first + _STEPS_AT_ONCE)
        is_before = tf.less(key, starts[chunk].astype("int32"))
        parts.append(tf.reduce_sum(tf.where(is_before, 0, jumps[chunk].astype("int32"))))
    # The two clamps change no result. TensorRT bounds a size op by op, and refuses one whose bound is negative.
    result = tf.cast(fraction, "int32")
    if parts:
        levels = np.cumsum([0, *jumps])
        result += tf.minimum(tf.maximum(functools.reduce(tf.add, parts), int(levels.min())), int(levels.max()))
    return tf.maximum(result, int(min(form.least, 1))) if form.least >= 0 else result
