"""Convert one program, run its ONNX beside TensorFlow on feeds of our own, and build its engine."""

from __future__ import annotations

import contextlib
import re
import signal
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import onnx
import onnxruntime
import tensorflow as tf

import trtprep
from trtprep.engine.builder_process import Request
from trtprep.engine.child import run_child
from trtprep.engine.failures import explain, refuse_changed_model
from trtprep.engine.machine import RTX_LIBRARY

from tests.programs.program import Feeds, Program
from tests.support import graph_mode, tf1

Word = Literal["built", "not built", "refused", "wrong", "crashed", "invalid", "unsound"]
Run = Callable[[Feeds], list[np.ndarray]]

FAILURES = ("wrong", "crashed", "invalid", "unsound")
_FEEDS = 14
_TOLERANCE = 1e-4  # of an element's size plus the tensor's typical size
# Where values cancel, or ONNX Runtime's sigmoid is near 0, a small result has the rounding errors of larger values.
_FLOOR = 1e-5  # of the largest float that is fed
_NUDGE = 1e-6  # of each float that is fed
_NUDGES = 4
_NOISE_FACTOR = 4
_MOST_SECONDS_TO_BUILD = 40  # most take under one, and some never end
_ONLY_FATAL_ERRORS = 4  # ONNX Runtime's log level


class Verdict(NamedTuple):
    """What became of a program.

    built, not built  model.onnx gives TensorFlow's answers, and TensorRT-RTX does or does not build it
    refused           trtprep declined, and named a node
    wrong             other answers, or an ONNX that does not run, or a check of trtprep's that failed, rightly or not
    crashed           any other error, or the end of the process
    invalid           ONNX's checker rejects the file
    unsound           TensorFlow can't run the program, which is a fault of the generator
    """

    word: Word
    detail: str = ""


def judge(program: Program, **options: object) -> Verdict:
    """Convert the program with validation on, and with any further options of `trtprep.convert`."""
    feeds = program.feeds(_FEEDS)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        try:
            model, graph_def, outputs = _traced(program, folder)
            reference = stack.enter_context(_opened_in_tensorflow(graph_def, outputs))
            wanted = [reference(each) for each in feeds]
        except Exception as error:
            return Verdict("unsound", _described(error))
        try:
            shapes = [each.flag for each in program.inputs]
            report = trtprep.convert(model, folder / "out", input=shapes, target="rtx", until="export", **options)
        except Exception as error:
            return _verdict_on(error)
        path = folder / "out" / "model.onnx"
        return _compare(path, feeds, wanted, reference) or _build(path, report)


def _traced(program: Program, folder: Path) -> tuple[object, tf1.GraphDef, list[str]]:
    """Return what to convert, its graph, and the names of its outputs. TF1 gives a frozen file, and TF2 a function."""
    function, specs = program.function(), [each.spec for each in program.inputs]
    if program.dialect == "v2":
        traced = tf.function(function, autograph=False).get_concrete_function(*specs)
        return traced, traced.graph.as_graph_def(), [each.name for each in traced.outputs]
    with graph_mode("v1") as graph:
        results = function(*(tf1.placeholder(each.dtype, each.shape, each.name) for each in specs))
        outputs = [tf.identity(result, f"out{position}").name for position, result in enumerate(results)]
    path, graph_def = folder / "model.pb", graph.as_graph_def()
    path.write_bytes(graph_def.SerializeToString())
    return path, graph_def, outputs


@contextlib.contextmanager
def _opened_in_tensorflow(graph_def: tf1.GraphDef, outputs: list[str]) -> Iterator[Run]:
    config = tf1.ConfigProto(device_count={"GPU": 0})
    config.graph_options.rewrite_options.disable_meta_optimizer = True  # Grappler changes answers
    config.graph_options.optimizer_options.opt_level = tf1.OptimizerOptions.L0
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(graph_def, name="")
    with contextlib.closing(tf1.Session(graph=graph, config=config)) as session:
        yield lambda feeds: session.run(outputs, {f"{name}:0": array for name, array in feeds.items()})


def _opened_in_onnx_runtime(path: Path) -> Run:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = _ONLY_FATAL_ERRORS
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    # A frozen graph names no outputs, so a node that TensorFlow left unused may be one too.
    names = sorted(each.name for each in session.get_outputs() if re.fullmatch(r"out(put_)?\d", each.name))
    return lambda feeds: session.run(names, {each.name: feeds[each.name] for each in session.get_inputs()})


def _verdict_on(error: Exception) -> Verdict:
    """Judge a conversion that did not end."""
    if not isinstance(error, trtprep.TrtprepError):
        return Verdict("crashed", _described(error))
    checks = [check for stage in error.report.stages for check in stage.checks] if error.report else []
    is_blocked = error.cause.startswith("can't export")  # the report lists each blocker as a failed check
    if not is_blocked and any(check.status == "failed" for check in checks):
        return Verdict("wrong", error.cause)
    if "ONNX's form of it" in error.cause:
        return Verdict("invalid", error.cause)
    is_refusal = re.search(r"\b(nodes?|loop) '", error.cause) and "a bug" not in error.remedy
    return Verdict("refused" if is_refusal else "crashed", error.cause)


def _compare(path: Path, feeds: list[Feeds], wanted: list[list[np.ndarray]], reference: Run) -> Verdict | None:
    """Return the verdict on a faulty file, or None if it is right."""
    try:
        onnx.checker.check_model(path, full_check=True)
        run = _opened_in_onnx_runtime(path)
    except Exception as error:  # these libraries' exceptions share no base class
        return Verdict("invalid", _described(error))
    for fed, wants in zip(feeds, wanted):
        where = ", ".join(f"{name}={list(array.shape)}" for name, array in fed.items())
        try:
            gots = run(fed)
        except Exception as error:
            return Verdict("wrong", f"on {where}: {_described(error)}")
        if len(gots) != len(wants):
            return Verdict("wrong", f"{len(gots)} outputs, not {len(wants)}")
        floor = _FLOOR * max([1, *(np.abs(array).max() for array in fed.values() if array.dtype.kind == "f")])
        if not any(_difference(want, got, floor) for want, got in zip(wants, gots)):
            continue
        for want, got, noise in zip(wants, gots, _noise(reference, fed, wants)):
            if difference := _difference(want, got, floor + _NOISE_FACTOR * noise):
                return Verdict("wrong", f"on {where}: {difference}")
    return None


def _noise(reference: Run, feeds: Feeds, wants: list[np.ndarray]) -> list[np.ndarray]:
    """Return how far each element of TensorFlow's own answers moves when the fed floats change in their last bits."""
    generator = np.random.default_rng(0)
    noises = [np.zeros(np.shape(want)) for want in wants]
    for _ in range(_NUDGES):
        nudged = dict(feeds)
        for name, array in feeds.items():
            if array.dtype.kind == "f":
                nudged[name] = array * generator.uniform(1 - _NUDGE, 1 + _NUDGE, array.shape).astype(array.dtype)
        for noise, want, moved in zip(noises, wants, reference(nudged)):
            if np.shape(moved) == noise.shape:
                np.maximum(noise, np.abs(moved - want), out=noise)
    return noises


def _difference(want: np.ndarray, got: np.ndarray, slack: np.ndarray | float) -> str | None:
    """Describe the first element that is off, or return None if the arrays agree. Integers must be equal."""
    want = np.asarray(want)
    if (want.shape, want.dtype) != (got.shape, got.dtype):
        return f"{got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
    allowed = 0
    if want.dtype.kind == "f":
        allowed = _TOLERANCE * (np.abs(want) + np.median(np.abs(want))) + slack
    is_off = ~(np.abs(got - want) <= allowed)  # NaN is off too
    if not is_off.any():
        return None
    at = tuple(np.argwhere(is_off)[0].tolist())
    return f"{got[at]}, not {want[at]}, at {list(at)}; {is_off.sum()} of {is_off.size} differ"


def _build(path: Path, report: trtprep.Report) -> Verdict:
    """Build as trtprep does, but without its search for the node that a failure is due to, which takes many builds."""
    export = report.stage("export")
    if any(check.name == "the target" for check in export.checks):  # a conversion that went on would have refused
        return Verdict("refused", export.notices[-1])
    profiles = {each.name: each.profile for each in report.inputs if each.profile}
    try:
        with _time_limit(_MOST_SECONDS_TO_BUILD):
            answer = run_child(Request(RTX_LIBRARY, str(path), str(path.with_suffix(".engine")), [profiles]))
        if answer.failure:
            raise explain(answer)
        refuse_changed_model(answer.warnings)
    except trtprep.ConversionError as error:
        return Verdict("not built", error.cause)
    return Verdict("built", report.status)


@contextlib.contextmanager
def _time_limit(seconds: int) -> Iterator[None]:
    def give_up(*_: object) -> None:
        raise trtprep.ConversionError(f"TensorRT did not finish in {seconds} s.")

    earlier = signal.signal(signal.SIGALRM, give_up)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, earlier)


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"
