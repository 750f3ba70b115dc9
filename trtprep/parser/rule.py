"""What a rule of a TensorRT parser is, and the TensorRT versions and operator families that the rules speak of."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from trtprep.graph.kinds import ops
from trtprep.parser.onnx_view import Op

Version = tuple[int, int]


class Versions(NamedTuple):
    """The classic TensorRT versions from `first` to `last`."""

    title: str
    first: Version = (8, 2)
    last: Version = (99, 0)

    def holds(self, version: Version) -> bool:
        return self.first <= version <= self.last


ALL = Versions("All")
ONLY_8_2 = Versions("8.2", last=(8, 2))
UP_TO_8_5 = Versions("8.2, 8.5", last=(8, 5))
UP_TO_8_6 = Versions("8.2 to 8.6", last=(8, 6))
FROM_8_5 = Versions("8.5 on", first=(8, 5))
# The newest importers that were read are those of 10.1. Later versions are held to their rules.
FROM_10 = Versions("10 on", first=(10, 0))


@dataclass(frozen=True)
class Rule:
    name: str
    versions: Versions
    kinds: frozenset[str] | None  # the ONNX operators that it is about; None for all
    is_broken: Callable[[Op], bool]
    says: str  # completes the sentence "TensorRT ..."
    source: str  # a function of onnx-tensorrt's importers, or a part of a TensorRT header
    is_for_shape_tensors: bool = False  # is it only about the nodes whose values decide a shape?


ACTIVATIONS = ops("Celu Elu Gelu HardSigmoid LeakyRelu PRelu Relu Selu Sigmoid Softplus Softsign Tanh ThresholdedRelu")
FLOAT_FUNCTIONS = ops(
    "Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Log Reciprocal Round Sin Sinh Sqrt Tan"
)
ARITHMETIC = ops("Add Sub Mul Div Max Min Sum")
COMPARISONS = ops("Equal Greater GreaterOrEqual Less LessOrEqual")
REDUCTIONS = ops("ReduceMax ReduceMin ReduceProd ReduceSum")
RESHAPES = ops("Flatten Identity Reshape Squeeze Unsqueeze")
MOVES = ops("Concat Expand Gather Slice Split Tile Transpose")
POOLS = ops("AveragePool MaxPool")
CONVOLUTIONS = ops("Conv ConvTranspose")
RECURRENT = ops("GRU LSTM")
RANKINGS = ops("ArgMax ArgMin TopK")
QUANTISERS = ops("QuantizeLinear DequantizeLinear")

# The operators whose importers were read. These are all that trtprep writes.
READ = (
    (ACTIVATIONS | FLOAT_FUNCTIONS | ARITHMETIC | COMPARISONS | REDUCTIONS | RESHAPES | MOVES | POOLS | CONVOLUTIONS)
    | (RECURRENT | RANKINGS | QUANTISERS)
    | ops(
        """Abs And Cast Clip Constant ConstantOfShape CumSum DepthToSpace Einsum GatherElements GatherND Gemm If IsNaN
        LRN LayerNormalization LogSoftmax Loop MatMul Neg NonMaxSuppression NonZero Not Or Pad Pow Range ReduceMean
        Resize ReverseSequence ScatterElements ScatterND Shape Sign Size Softmax SpaceToDepth Where"""
    )
)
