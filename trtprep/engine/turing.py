"""Write the FP32 matrix products of a parsed network in a form that TensorRT-RTX builds for Turing GPUs.

It has no FP32 matrix product for them, so each becomes a broadcast multiplication and a sum:

    left[M, K] @ right[K, N]  becomes  sum(left[M, 1, K] * transposed right[1, N, K], last axis)

The summed axes go last, since TensorRT then fuses both steps and need not store the M x N x K terms.
This is done to the network and not to model.onnx, so that one bundle serves every GPU.

Like builder_process.py, which uses it, this file imports nothing from trtprep.
"""

from __future__ import annotations

import string
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from trtprep.engine.trt_api import TrtModule, TrtObject


class _Equation(NamedTuple):
    """A product as einsum writes it: a letter for each axis."""

    left: str
    right: str
    result: str


def replace_fp32_products(trt: TrtModule, network: TrtObject) -> int:
    """Replace each FP32 MatMul and Einsum, those in loops and recurrent layers too, and return how many there were."""
    layers = list(map(network.get_layer, range(network.num_layers)))
    count = 0
    for layer in layers:
        equation = _equation_of(trt, layer)
        if equation and layer.get_output(0).dtype == trt.DataType.FLOAT:
            total = _multiply_and_sum(trt, network, layer, equation)
            _substitute(network, layers, layer.get_output(0), total)
            count += 1
    return count


def _equation_of(trt: TrtModule, layer: TrtObject) -> _Equation | None:
    """Return None unless the layer is a product of two tensors that sums over an axis."""
    # The bindings return every layer as an ILayer. Assigning the class is their way to cast it.
    if layer.type == trt.LayerType.MATRIX_MULTIPLY:
        layer.__class__ = trt.IMatrixMultiplyLayer
        return _matrix_equation(trt, layer)
    if layer.type == trt.LayerType.EINSUM and layer.num_inputs == 2:
        layer.__class__ = trt.IEinsumLayer
        return _einsum_equation(layer.equation)
    return None


def _matrix_equation(trt: TrtModule, layer: TrtObject) -> _Equation:
    kinds = trt.MatrixOperation
    left = {kinds.NONE: "MK", kinds.TRANSPOSE: "KM", kinds.VECTOR: "K"}[layer.op0]
    right = {kinds.NONE: "KN", kinds.TRANSPOSE: "NK", kinds.VECTOR: "K"}[layer.op1]
    batch = string.ascii_lowercase[: len(layer.get_input(0).shape) - len(left)]
    return _Equation(batch + left, batch + right, batch + (left + right).replace("K", ""))


def _einsum_equation(text: str) -> _Equation | None:
    operands, arrow, result = text.replace(" ", "").partition("->")
    left, right = operands.split(",")
    takes_diagonal = any(len(set(axes)) < len(axes) for axes in (left, right))
    if not arrow or "." in text or takes_diagonal or set(left + right) == set(result):
        return None
    return _Equation(left, right, result)


def _multiply_and_sum(trt: TrtModule, network: TrtObject, layer: TrtObject, equation: _Equation) -> TrtObject:
    summed = "".join(sorted(set(equation.left + equation.right) - set(equation.result)))
    axes = equation.result + summed
    left = _aligned(trt, network, layer.get_input(0), equation.left, axes)
    right = _aligned(trt, network, layer.get_input(1), equation.right, axes)
    terms = network.add_elementwise(left, right, trt.ElementWiseOperation.PROD).get_output(0)
    summed_bits = sum(1 << axes.index(letter) for letter in summed)
    return network.add_reduce(terms, trt.ReduceOperation.SUM, summed_bits, False).get_output(0)


def _aligned(trt: TrtModule, network: TrtObject, tensor: TrtObject, has: str, wanted: str) -> TrtObject:
    """Return the tensor with its axes in the wanted order, and with an axis of size 1 for each that it lacks."""
    lacking = "".join(letter for letter in wanted if letter not in has)
    shuffle = network.add_shuffle(tensor)
    shuffle.reshape_dims = [0] * len(has) + [1] * len(lacking)  # 0 keeps a size
    shuffle.second_transpose = trt.Permutation([(has + lacking).index(letter) for letter in wanted])
    return shuffle.get_output(0)


def _substitute(network: TrtObject, layers: list[TrtObject], old: TrtObject, new: TrtObject) -> None:
    """Make everything read `new`, which also takes the name. TensorRT drops the layer that nothing reads."""
    name = old.name
    for layer in layers:
        for index in range(layer.num_inputs):
            read = layer.get_input(index)
            if read is not None and read.name == name:
                layer.set_input(index, new)
    old.name = f"{name}_replaced"
    new.name = name
    if old.is_network_output:
        network.unmark_output(old)
        network.mark_output(new)
