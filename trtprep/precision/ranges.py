"""Find the nodes whose values FP16 can't hold."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from trtprep.graph.kinds import ops
from trtprep.graph.order import reachable
from trtprep.precision.runs import Feeds, copy_of, run

HEAVY = ops("Conv ConvTranspose MatMul Gemm Einsum LSTM GRU RNN")
_LARGEST = float(np.finfo("float16").max) / 4  # later inputs may go further than the samples
_SMALLEST = float(np.finfo("float16").smallest_normal)
# After one of these, a huge mask or a tiny epsilon has done its work.
_ABSORBING = ops("Softmax LogSoftmax Sigmoid Tanh Exp Log Div ArgMax ArgMin TopK Less Greater Equal")
_ROUNDING = ops("Floor Ceil Round")


def out_of_range(model: Any, types: Mapping[str, int], samples: Feeds) -> dict[str, str]:
    """Return the nodes to keep in FP32, each with the reason."""
    nodes = list(model.graph.node)
    producers = {name: node for node in nodes for name in node.output}
    users = defaultdict(list)
    for node in nodes:
        for name in node.input:
            users[name].append(node)
    constants = {
        each.name: numpy_helper.to_array(each)
        for each in model.graph.initializer
        if each.data_type == TensorProto.FLOAT
    }
    peaks = _peaks(
        model, [name for name, kind in types.items() if kind == TensorProto.FLOAT and name not in constants], samples
    )
    peaks |= {name: float(np.abs(array[np.isfinite(array)]).max(initial=0)) for name, array in constants.items()}

    def following(names: Iterable[str]) -> list[str]:
        def onward(name: str) -> list[str]:
            passing = [
                node for node in users[name] if node.op_type not in _ABSORBING | HEAVY and not _ends_a_root(node)
            ]
            return [output for node in passing for output in node.output if types.get(output) == TensorProto.FLOAT]

        return [node.name for name in reachable(names, onward) for node in users[name]]

    def _ends_a_root(node: Any) -> bool:
        return node.op_type == "Mul" and any(
            producers[name].op_type == "Reciprocal" for name in node.input if name in producers
        )

    def sources(name: str) -> list[str]:
        node = producers.get(name)
        return (
            [each for each in node.input if types.get(each) == TensorProto.FLOAT]
            if node and node.op_type not in HEAVY
            else []
        )

    def peak(node: Any) -> float:
        largest = max((peaks.get(name, 0) for name in (*node.input, *node.output)), default=0)
        return largest * largest if node.op_type == "LayerNormalization" else largest

    def has_faint_values(node: Any) -> bool:
        return any(0 < peaks.get(name, 0) < _SMALLEST for name in (*node.input, *node.output))

    rounded = [
        node.output[0] if node.op_type in _ROUNDING else node.input[0]
        for node in nodes
        if node.op_type in _ROUNDING
        or (node.op_type == "Cast" and types.get(node.output[0]) in (TensorProto.INT32, TensorProto.INT64))
    ]
    exact = [producers[name] for name in reachable(rounded, sources) if name in producers]
    epsilons = [name for name, array in constants.items() if array.size == 1 and 0 < peaks[name] < _SMALLEST]
    reasons = {
        "its result is rounded to whole numbers": [node.name for node in exact if node.op_type not in HEAVY],
        "its values are too small for FP16": [
            *following(epsilons),
            *(node.name for node in nodes if has_faint_values(node)),
        ],
        "its values could overflow FP16": [
            *following(name for name in constants if peaks[name] > _LARGEST),
            *(node.name for node in nodes if peak(node) > _LARGEST),
        ],
    }
    return {name: reason for reason, names in reasons.items() for name in names}


def _peaks(model: Any, names: list[str], samples: Feeds) -> dict[str, float]:
    """Return each tensor's largest finite size. The model itself reduces them, so that they need not be held."""
    probed = copy_of(model)
    graph = probed.graph
    graph.initializer.extend(numpy_helper.from_array(np.array(n, "float32"), f"#{n}") for n in (0, np.inf))
    del graph.output[:]
    for name in names:
        graph.node.extend(
            [
                helper.make_node("Abs", [name], [f"{name}#size"]),
                helper.make_node("Less", [f"{name}#size", "#inf"], [f"{name}#is_finite"]),
                helper.make_node("Where", [f"{name}#is_finite", f"{name}#size", "#0"], [f"{name}#finite"]),
                helper.make_node("ReduceMax", [f"{name}#finite"], [f"{name}#peak"], keepdims=0),
            ]
        )
        graph.output.append(helper.make_tensor_value_info(f"{name}#peak", TensorProto.FLOAT, []))
    found = run(probed, samples) if names else {}
    return {name: float(np.max(found[f"{name}#peak"])) for name in names}
