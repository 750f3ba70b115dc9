"""Turn what TensorRT said, or its crash, into an error that names the TensorFlow node."""

from __future__ import annotations

import re
import shlex

from trtprep.engine.builder_records import Answer, Failure, Message
from trtprep.errors import ConversionError, InputError, TrtprepError, first_line, listing
from trtprep.graph.names import source_name

CUT_IT_OFF = "Cut that part off with --input or --output. With --until export you get the ONNX file alone."
# TensorRT only warns of these, and builds an engine that is wrong or can't run.
_FATAL_WARNINGS = {
    "not self-consistent": "Narrow the shapes with --batch or --input NAME=SHAPE.",
    "Was not able to infer kOPT": CUT_IT_OFF,  # a tensor's length depends on the data
    "Defaulting to INT8": "Export the model without its fake quantisation, or use --until export.",
    "range of FLOAT was clamped": "Scale that constant into float32's range.",
}
_NOT_ON_TURING = "for Turing (SM75)"  # in TensorRT-RTX's error about an op that it builds only for later GPUs
_FOR_TURING = (
    "Convert with --precision fp16. Or install classic TensorRT, with `pip install tensorrt-cu12`, "
    "and convert without --target."
)
_VERBS = {Failure.PARSE: "can't parse", Failure.BUILD: "can't build", Failure.CRASH: "crashed on"}
_MOST_LETTERS = 400  # of one message


class NodeError(ConversionError):
    """TensorRT turned down what these TensorFlow nodes became."""

    def __init__(self, cause: str, nodes: list[str], remedy: str = CUT_IT_OFF) -> None:
        super().__init__(cause, remedy)
        self.nodes = nodes


def refuse_changed_model(warnings: list[Message]) -> None:
    """Raise an error for a warning which means that the engine would not compute what the model does."""
    for words, remedy in _FATAL_WARNINGS.items():
        for warning in warnings:
            if words not in warning.text:
                continue
            where = f" at {_subject(warning)}" if warning.node else ""
            cause = f"TensorRT would build an engine that can't be trusted{where}: {_readable(warning.text)}."
            to_cut_off = [source_name(warning.node)] if warning.node and remedy == CUT_IT_OFF else []
            raise NodeError(cause, to_cut_off, remedy)


def explain(answer: Answer) -> TrtprepError:
    """Return the error for an answer that reports a failure."""
    assert answer.failure
    if answer.failure is Failure.IMPORT:
        return ConversionError(
            f"TensorRT can't be loaded here ({first_line(answer.errors[0].text)}).",
            "On x86-64, run `pip install tensorrt-rtx-cu12`. On a Jetson, make the venv with --system-site-packages. "
            "To build elsewhere, name that machine with --target.",
        )
    if answer.failure is Failure.SETTING:
        return InputError(answer.errors[0].text, answer.remedy)
    if answer.failure is Failure.SHAPE_INPUT:
        flags = " ".join(f"--set {shlex.quote(name)}=VALUE" for name in answer.shape_inputs)
        return ConversionError(
            f"the values of input {listing(answer.shape_inputs)} decide shapes inside the model.", f"Fix them:  {flags}"
        )
    errors = answer.errors if answer.failure is Failure.PARSE else [first_cause(answer.errors)]
    lines = dict.fromkeys(f"{_subject(error)}: {_readable(error.text)}." for error in errors)
    separator = " " if len(lines) == 1 else ":\n  "
    cause = f"TensorRT {_VERBS[answer.failure]}{separator}" + "\n  ".join(lines)
    if any(_NOT_ON_TURING in error.text for error in errors):
        return ConversionError(cause, _FOR_TURING)
    return NodeError(cause, [source_name(error.node) for error in errors if error.node])


def first_cause(errors: list[Message]) -> Message:
    """Return the first error that is not about CUDA. Without a GPU those are common, and mislead."""
    for error in errors:
        if "CUDA" not in error.text:
            return error
    return Message("it gives no reason")


def _subject(message: Message) -> str:
    if not message.node:
        return "the model"
    op = f" (ONNX {message.op})" if message.op else ""
    return f"node '{source_name(message.node)}'{op}"


def _readable(text: str) -> str:
    """Return the text on one line, without the place in TensorRT's source code."""
    one_line = " ".join(text.split())
    return first_line(re.sub(r" In \w+ at \S+:\d+", "", one_line), _MOST_LETTERS)
