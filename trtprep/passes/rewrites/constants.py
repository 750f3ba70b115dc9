"""Fold what can be computed without the inputs."""

from __future__ import annotations

import functools
import math

import numpy as np

from trtprep.errors import ConversionError
from trtprep.graph.ir import Node, Value
from trtprep.graph.weights import Origin, Weights
from trtprep.passes.definitions import rewrite
from trtprep.passes.editor import Editor
from trtprep.tfbridge.kernels import RunError, evaluate
from trtprep.tfbridge.ops import is_pure

# A fold may grow its inputs up to this many elements. Past it, computing is cheaper than storing.
MOST_GROWTH = 1_000_000


@rewrite("constants folded")
def fold_constants(node: Node, editor: Editor) -> list[Value] | None:
    """Transpose(Const)  becomes  Const, and so does the Shape of a tensor whose sizes are known."""
    if node.op == "Const" or node.regions or not node.outputs:
        return None
    if all(value.known is not None for value in node.outputs):
        return [editor.constant(value.known, name=node.name) for value in node.outputs]
    results = folded(node, MOST_GROWTH)
    return [editor.constant(weights, name=node.name) for weights in results] if results else None


def folded(node: Node, most_elements: int) -> list[Weights] | None:
    """Return the outputs of a node whose inputs are all constants, or None if it can't or shouldn't be folded.

    Outputs that come from large inputs are computed only when they are read.
    """
    inputs = [value.weights for value in node.inputs if value.weights]
    is_repeatable = is_pure(node.op) or node.op.startswith("Stateless")
    if not is_repeatable or not inputs or len(inputs) < len(node.inputs):
        return None
    if any(value.dtype in ("variant", "resource") for value in node.outputs):
        return None
    # These may be needed long after the node is gone.
    op, attrs, name = node.op, node.attrs, node.name

    def compute() -> list[np.ndarray]:
        try:
            return evaluate(op, attrs, [weights.load() for weights in inputs])
        except RunError as error:
            raise ConversionError(
                f"node '{name}' ({op}) fails on its constant inputs: {error}.", "Fix the model."
            ) from None

    def compute_output(index: int) -> np.ndarray:
        return compute()[index]

    shapes = [value.static_shape for value in node.outputs if value.static_shape is not None]
    input_size = sum(weights.size for weights in inputs)
    output_size = sum(math.prod(shape) for shape in shapes)
    if output_size > max(most_elements, input_size):
        return None
    knows_all_shapes = len(shapes) == len(node.outputs)
    if knows_all_shapes and not all(weights.is_small for weights in inputs):
        steps = 1 + sum(weights.steps for weights in inputs)
        results = []
        for value, shape in zip(node.outputs, shapes):
            origin = Origin((op, tuple(sorted(attrs.items())), value.index), tuple(inputs))
            results.append(Weights(value.dtype, shape, functools.partial(compute_output, value.index), steps, origin))
        return results
    try:
        return [Weights.of(array) for array in compute()]
    except ConversionError:
        return None  # perhaps in a branch that never runs
