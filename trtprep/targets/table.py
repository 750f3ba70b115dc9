"""The TensorRT versions that a model can be converted for, one row of data each."""

from __future__ import annotations

from dataclasses import dataclass, replace

from trtprep.errors import InputError

# The first opset that has each of these operators.
_FIRST_OPSET = {"Trilu": 14, "LayerNormalization": 17, "Gelu": 20}


@dataclass(frozen=True)
class Target:
    """What one TensorRT version can build, and how its trtexec is called."""

    name: str
    title: str
    version: tuple[int, int] | None  # of classic TensorRT; None for TensorRT-RTX
    opset: int  # the highest that an export may use
    lacks: frozenset[str]  # ONNX operators that an export could hold, and that it can't build
    edge_types: frozenset[str]  # the narrow and wide types that an input or output may keep
    has_int64: bool = True
    is_jetson: bool = False
    has_dla: bool = False
    is_strongly_typed: bool = True  # can it take precision from the graph alone?
    has_precision_flags: bool = False  # does its trtexec take --fp16 and --int8?
    pins_layers: bool = True  # can trtexec be told to keep a layer in FP32?
    takes_several_profiles: bool = True  # has its trtexec --profile and --useProfile? They came with 10.0
    boards_without_int8: str = ""  # whose GPUs have no INT8 arithmetic
    most_nms_boxes: int = 5000  # that its own NMS considers
    trtexec: str = "trtexec"
    workspace_flag: str = "--memPoolSize=workspace:{}"
    default_workspace: int | None = None  # MiB
    build_only_flag: str = "--skipInference"
    plugin_flag: str = "--staticPlugins"

    def at_opset(self, opset: int | None) -> Target:
        """Return this target, held to the operators that an older opset has."""
        if opset is None:
            return self
        if opset > self.opset:
            raise InputError(f"--opset {opset}: {self.title} reads up to opset {self.opset}.", "Lower it, or drop it.")
        too_new = {op for op, first in _FIRST_OPSET.items() if first > opset}
        return replace(self, opset=opset, lacks=self.lacks | too_new)


def is_tensorrt_8(target: Target) -> bool:
    return target.version is not None and target.version[0] == 8


_ALWAYS_LACKING = frozenset({"Unique", "Compress"})
_USUAL_EDGE_TYPES = frozenset({"uint8", "float64"})

RTX = Target(
    name="rtx",
    title="TensorRT-RTX",
    version=None,
    opset=20,
    lacks=_ALWAYS_LACKING | {"NonZero", "NonMaxSuppression"},
    edge_types=_USUAL_EDGE_TYPES | {"int8"},
    takes_several_profiles=False,  # the library does, but its program is not documented to
    trtexec="tensorrt_rtx",
)
_TRT_11 = Target(
    name="trt11", title="TensorRT 11", version=(11, 0), opset=20, lacks=_ALWAYS_LACKING, edge_types=_USUAL_EDGE_TYPES
)
_TRT_10 = replace(_TRT_11, name="trt10", title="TensorRT 10", version=(10, 1), has_precision_flags=True)
_TRT_8_6 = replace(
    _TRT_10,
    name="trt8",
    title="TensorRT 8.6",
    version=(8, 6),
    opset=17,
    lacks=_ALWAYS_LACKING | {"Gelu"},
    has_int64=False,
    is_strongly_typed=False,
    takes_several_profiles=False,
)
_JETPACK_5 = replace(
    _TRT_8_6,
    name="jetpack5",
    title="JetPack 5 (TensorRT 8.5)",
    version=(8, 5),
    lacks=_TRT_8_6.lacks | {"LayerNormalization", "IsInf", "TopK with a varying K"},
    is_jetson=True,
    has_dla=True,
    build_only_flag="--buildOnly",
    plugin_flag="--plugins",
)
_JETPACK_4 = replace(
    _JETPACK_5,
    name="jetpack4",
    title="JetPack 4 (TensorRT 8.2)",
    version=(8, 2),
    opset=13,
    # Its NonMaxSuppression pads the result, which is not what ONNX means by it.
    lacks=_JETPACK_5.lacks
    | {"NonZero", "NonMaxSuppression", "OneHot", "Mod", "Xor", "Trilu", "Conv with a varying kernel"},
    edge_types=_USUAL_EDGE_TYPES - {"uint8"},
    pins_layers=False,
    boards_without_int8="a Nano, TX1 or TX2",
    workspace_flag="--workspace={}",
    default_workspace=1024,  # its own is 16, which rules out most kernels
)
_JETPACK_6 = replace(
    _TRT_10, name="jetpack6", title="JetPack 6 (TensorRT 10.3)", version=(10, 3), is_jetson=True, has_dla=True
)
_JETPACK_7 = replace(_TRT_10, name="jetpack7", title="JetPack 7 (TensorRT 10.13)", version=(10, 13), is_jetson=True)

TARGETS = {
    each.name: each for each in (RTX, _TRT_8_6, _TRT_10, _TRT_11, _JETPACK_4, _JETPACK_5, _JETPACK_6, _JETPACK_7)
}
