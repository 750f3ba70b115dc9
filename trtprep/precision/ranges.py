"""Find the nodes whose values FP16 can't hold."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx
from onnx import TensorProto

from trtprep.graph.kinds import ops
from trtprep.graph.order import reachable
from trtprep.precision.half import reads
from trtprep.precision.measure import finite_peak
from trtprep.precision.store import Store

HEAVY = ops("Conv ConvTranspose MatMul Gemm Einsum LSTM GRU RNN")
LARGEST = float(np.finfo("float16").max) / 4  # later inputs may go further than the samples
_SMALLEST = float(np.finfo("float16").smallest_normal)
# After one of these, a huge mask or a tiny epsilon has done its work.
_ABSORBING = ops("Softmax LogSoftmax Sigmoid Tanh Exp Log Div ArgMax ArgMin TopK Less Greater Equal")
_ROUNDING = ops("Floor Ceil Round")
_WITH_BIAS = ops("Conv ConvTranspose Gemm")


def out_of_range(
    model: onnx.ModelProto, types: Mapping[str, int], measured: Mapping[str, float], store: Store
) -> dict[str, str]:
    """Return the nodes to keep in FP32, each with the reason. `measured` has the largest size of each tensor."""
    flow, nodes = _Flow(model, types), model.graph.node
    constants = {each.name: each for each in model.graph.initializer if each.data_type == TensorProto.FLOAT}
    peaks = dict(measured) | {name: finite_peak(store.values(each)) for name, each in constants.items()}

    def could_overflow(node: onnx.NodeProto) -> bool:
        largest = max((peaks.get(name, 0) for name in (*node.input, *node.output)), default=0)
        if node.op_type == "LayerNormalization":  # it sums squares
            largest *= largest
        return largest > LARGEST

    def has_faint_values(node: onnx.NodeProto) -> bool:
        return any(0 < peaks.get(name, 0) < _SMALLEST for name in (*_inputs_but_bias(node), *node.output))

    scalars = [name for name, each in constants.items() if math.prod(each.dims) == 1]
    operands = {name for node in nodes for name in _inputs_but_bias(node)}
    epsilons = [name for name in scalars if name in operands and 0 < peaks[name] < _SMALLEST]
    masks = [name for name in constants if peaks[name] > LARGEST]
    too_small = [*flow.until_absorbed(epsilons), *filter(has_faint_values, nodes)]
    too_large = [*flow.until_absorbed(masks), *filter(could_overflow, nodes)]
    reasons = {node.name: "its result is rounded to whole numbers" for node in flow.before_rounding()}
    reasons |= {node.name: "its values are too small for FP16" for node in too_small}
    reasons |= {node.name: "its values could overflow FP16" for node in too_large}
    return reasons


def _inputs_but_bias(node: onnx.NodeProto) -> Sequence[str]:
    """A layer's bias may be too faint for FP16: what is lost of it is below the rounding of the layer's result."""
    return node.input[:2] if node.op_type in _WITH_BIAS else node.input


def size_arithmetic(model: onnx.ModelProto) -> list[str]:
    """Return the nodes that compute from shapes and constants alone. FP16 counts exactly only up to 2,048."""
    from_data = {each.name for each in model.graph.input}
    tables = {
        each.name for each in model.graph.initializer if len(each.dims) > 1 and each.data_type == TensorProto.FLOAT
    }
    from_shapes: set[str] = set()
    names = []
    for node in model.graph.node:
        read = set(reads(node))
        is_embedding = node.op_type == "Gather" and node.input[0] in tables  # of positions, for one
        if is_embedding or (node.op_type not in ("Shape", "Size") and not read.isdisjoint(from_data)):
            from_data.update(node.output)
        elif node.op_type in ("Shape", "Size") or not read.isdisjoint(from_shapes):
            from_shapes.update(node.output)
            names.append(node.name)
    return names


class _Flow:
    """Follows FP32 tensors through the outermost graph, stopping at convolutions and matrix products."""

    def __init__(self, model: onnx.ModelProto, types: Mapping[str, int]) -> None:
        self._nodes = list(model.graph.node)
        self._types = types
        self._producers = {name: node for node in self._nodes for name in node.output}
        self._users = defaultdict(list)
        for node in self._nodes:
            for name in node.input:
                self._users[name].append(node)

    def until_absorbed(self, constants: Iterable[str]) -> list[onnx.NodeProto]:
        """Return the nodes that these constants flow through, up to the one after which their size is gone."""

        def onward(name: str) -> list[str]:
            passing = [node for node in self._users[name] if not self._absorbs(node)]
            return self._floats(output for node in passing for output in node.output)

        return [node for name in reachable(constants, onward) for node in self._users[name]]

    def before_rounding(self) -> list[onnx.NodeProto]:
        """Return the nodes that lead from the last layer to a rounding, or to a cast to integers."""
        rounded = []
        for node in self._nodes:
            if node.op_type in _ROUNDING:
                rounded.append(node.output[0])
            elif node.op_type == "Cast" and self._types.get(node.output[0]) in (TensorProto.INT32, TensorProto.INT64):
                rounded.append(node.input[0])

        def sources(name: str) -> list[str]:
            node = self._producers.get(name)
            return self._floats(node.input) if node and node.op_type not in HEAVY else []

        leading = [
            self._producers[name] for name in reachable(self._floats(rounded), sources) if name in self._producers
        ]
        return [node for node in leading if node.op_type not in HEAVY]

    def _absorbs(self, node: onnx.NodeProto) -> bool:
        # x * rsqrt(variance + epsilon) is a division too.
        factors = [self._producers[name].op_type for name in node.input if name in self._producers]
        return node.op_type in _ABSORBING | HEAVY or (node.op_type == "Mul" and "Reciprocal" in factors)

    def _floats(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self._types.get(name) == TensorProto.FLOAT]
