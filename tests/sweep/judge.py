"""Convert one case, run its ONNX beside TensorFlow, and build its engine."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Literal, NamedTuple
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import tensorflow as tf
import tf2onnx

import trtprep
from trtprep.engine import builder as build
from trtprep.engine import builder_process
from trtprep.errors import first_line

from tests.sweep.rows import Case, Input, Open

_RTOL = 1e-4
_TOLERANCE_IN_16_BITS = 1e-2
_ONLY_FATAL_ERRORS = 4  # ONNX Runtime's log level

Traced = tf.types.experimental.ConcreteFunction
Arrays = list[np.ndarray]  # one for each input, or for each output
Model = Traced | Path  # a case's function, or the .tflite file made from it
Converter = Callable[[Model, Case, Path], None]  # writes model.onnx into the folder, or raises Refused


class Verdict(NamedTuple):
    """What became of a case.

    "wrong" means other answers, or an ONNX that does not run. "invalid" means that the reference can't run the row.
    """

    word: Literal["correct", "refused", "wrong", "crashed", "invalid"]
    detail: str = ""
    ops: frozenset[str] = frozenset()  # the raw ops in the case's graph


class Refused(Exception):
    """The converter or TensorRT declined the case with an ordinary error."""


def judge(case: Case, convert: Converter) -> Verdict:
    """Convert the case, and compare its ONNX with TensorFlow on two samples."""
    try:
        function = traced(case)
        wanted = [run_tensorflow(function, sample) for sample in samples_of(case)]
    except Exception as error:
        return Verdict("invalid", " ".join(str(error).split())[-300:])
    return convert_and_compare(function, case, convert, wanted)._replace(ops=_ops_in(function))


def convert_and_compare(model: Model, case: Case, convert: Converter, wanted: list[Arrays]) -> Verdict:
    with tempfile.TemporaryDirectory() as folder:
        try:
            convert(model, case, Path(folder))
        except Refused as error:
            return Verdict("refused", str(error))
        except Exception as error:
            return Verdict("crashed", f"{type(error).__name__}: {first_line(error)}")
        try:
            results = [_run_onnx(Path(folder, "model.onnx"), sample) for sample in samples_of(case)]
        except Exception as error:  # ONNX Runtime's exceptions share no base class
            return Verdict("wrong", first_line(error))
    has_half_input = any(each.dtype == "float16" for each in case.inputs)
    for wants, gots in zip(wanted, results):
        if len(wants) != len(gots):
            return Verdict("wrong", f"{len(gots)} outputs, not {len(wants)}")
        for want, got in zip(wants, gots):
            if difference := _difference(want, got, case.atol, has_half_input):
                return Verdict("wrong", difference)
    return Verdict("correct")


def with_trtprep(model: Model, case: Case, folder: Path, validate: bool = False, **options: object) -> None:
    """Convert and build with trtprep. By default it does not validate, which would turn wrong into refused."""
    shapes = [f"x{position}={_ranges(each)}" for position, each in enumerate(case.inputs) if each.shape]
    with _building_in_this_process():
        try:
            trtprep.convert(model, folder, input=shapes, validate=validate, **options)
        except trtprep.TrtprepError as error:
            if _is_fault_of_trtprep(error):
                raise
            raise Refused(error.cause) from None


def with_tf2onnx(model: Model, case: Case, folder: Path, until: str = "build") -> None:
    """Convert with plain tf2onnx at our opset, and build as trtprep does."""
    path = folder / "model.onnx"
    specs = _specs(case)
    profiles = {
        spec.name: {"min": _corner(each, min), "opt": _corner(each, min), "max": _corner(each, max)}
        for spec, each in zip(specs, case.inputs)
        if None in spec.shape
    }
    try:
        if isinstance(model, Path):
            tf2onnx.convert.from_tflite(str(model), opset=17, output_path=str(path))
        else:
            tf2onnx.convert.from_function(model.owner, specs, opset=17, output_path=str(path))
    except Exception as error:
        raise Refused(first_line(error)) from None
    if until == "build" and not _builds(path, folder / "engine", profiles):
        raise Refused("TensorRT can't build it")


def _building_in_this_process() -> AbstractContextManager[object]:
    """Keep trtprep from starting a child for TensorRT. The sweep's own process already contains a crash."""
    return mock.patch.object(build, "run_child", lambda request, progress=None: builder_process.answer(request))


def _builds(model: Path, engine: Path, profiles: dict[str, dict[str, list[int]]]) -> bool:
    """Return whether TensorRT-RTX builds the ONNX file without changing its types."""
    answer = builder_process.answer(builder_process.Request("tensorrt_rtx", str(model), str(engine), [profiles]))
    return not answer.failure and not any("Defaulting to INT8" in warning.text for warning in answer.warnings)


def _is_fault_of_trtprep(error: trtprep.TrtprepError) -> bool:
    """Tell a pass that crashed, an invalid ONNX file, or a sound file called damaged, from an ordinary refusal."""
    return "bug" in error.remedy or any(words in error.cause for words in ("hit a bug", "ONNX's form of it", "damaged"))


def samples_of(case: Case) -> list[Arrays]:
    return [[each.sample(turn, position) for position, each in enumerate(case.inputs)] for turn in (0, 1)]


def _specs(case: Case) -> list[tf.TensorSpec]:
    return [
        tf.TensorSpec([None if isinstance(size, Open) else size for size in each.shape], each.dtype, f"x{position}")
        for position, each in enumerate(case.inputs)
    ]


def traced(case: Case) -> Traced:
    # A function that makes variables is traced twice, and both times must use the same layer.
    made: dict[str, object] = {}

    def call(*tensors: tf.Tensor) -> list[tf.Tensor]:
        tf.compat.v1.get_default_graph().made = made
        return case.call(list(tensors))

    owner = tf.function(call, autograph=False)
    function = owner.get_concrete_function(*_specs(case))
    function.owner = owner  # tf2onnx takes the tf.function, not its trace
    return function


def _ops_in(function: Traced) -> frozenset[str]:
    graph_def = function.graph.as_graph_def()
    ops = {node.op for node in graph_def.node}
    for inner in graph_def.library.function:
        ops.update(node.op for node in inner.node_def)
    return frozenset(ops)


def _corner(each: Input, choose: Callable[[tuple[int, int]], int]) -> list[int]:
    """Return the input's smallest shape if `choose` is min, and its largest if it is max."""
    return [choose(size.sizes) if isinstance(size, Open) else size for size in each.shape]


def _ranges(each: Input) -> str:
    """Return the shape as --input takes it, such as 1..3x8."""
    bounds = zip(_corner(each, min), _corner(each, max))
    return "x".join(str(least) if least == most else f"{least}..{most}" for least, most in bounds)


def run_tensorflow(function: Traced, sample: Arrays) -> Arrays:
    return [np.asarray(tensor.numpy()) for tensor in function(*map(tf.constant, sample))]


def _run_onnx(path: Path, sample: Arrays) -> Arrays:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = _ONLY_FATAL_ERRORS
    options.intra_op_num_threads = 1
    arrays = {f"x{position}": array for position, array in enumerate(sample)}
    feeds = {}
    for each in onnx.load(path).graph.input:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type)
        feeds[each.name] = np.asarray(arrays[each.name], dtype)
    return list(onnxruntime.InferenceSession(path, options).run(None, feeds))


def _typical_size(array: np.ndarray) -> float:
    """Return the median magnitude, but at least 1. NaN and infinities count as 0."""
    if array.size == 0:
        return 1
    magnitudes = np.abs(np.nan_to_num(array.astype(float), posinf=0, neginf=0))
    return max(1, np.median(magnitudes))


def _difference(want: np.ndarray, got: np.ndarray, atol: float, has_half_input: bool) -> str | None:
    """Describe the first entry that is off, or return None if the arrays agree."""
    if want.shape != got.shape:
        return f"shape {got.shape}, not {want.shape}"
    if want.dtype.kind in "biu":  # bools and integers must be equal
        is_off = want != got
    else:
        rtol = _RTOL
        if has_half_input or want.dtype == "float16":
            rtol = _TOLERANCE_IN_16_BITS
            atol = max(atol, _TOLERANCE_IN_16_BITS)
        is_off = ~np.isclose(got.astype(float), want.astype(float), rtol, atol * _typical_size(want), equal_nan=True)
    if not is_off.any():
        return None
    at = tuple(np.argwhere(is_off)[0].tolist())
    return f"{got[at]}, not {want[at]}, at {list(at)}; {is_off.sum()} of {is_off.size} differ"
