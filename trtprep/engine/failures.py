"""Turn what TensorRT said, or its crash, into an error that names the TensorFlow node."""

from __future__ import annotations

import re
import shlex
from typing import Any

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


class NodeError(ConversionError):
    """TensorRT turned down what these TensorFlow nodes became."""

    def __init__(self, cause: str, nodes: list[str], remedy: str = CUT_IT_OFF) -> None:
        super().__init__(cause, remedy)
        self.nodes = nodes


def refuse_changed_model(warnings: list[dict[str, Any]]) -> None:
    for words, remedy in _FATAL_WARNINGS.items():
        if warning := next((each for each in warnings if words in each["text"]), None):
            where = f" at {_subject(warning)}" if warning["node"] else ""
            cause = f"TensorRT would build an engine that can't be trusted{where}: {_readable(warning['text'])}."
            raise NodeError(cause, [source_name(warning["node"])] if remedy is CUT_IT_OFF and where else [], remedy)


def explain(result: dict[str, Any]) -> TrtprepError:
    """`result["errors"]` each have a text, and where they are known the ONNX node and its op."""
    failed, errors = result["failed"], result["errors"]
    if failed == "import":
        return ConversionError(
            f"TensorRT can't be loaded here ({first_line(errors[0]['text'])}).",
            "On x86-64, run `pip install tensorrt-rtx-cu12`. On a Jetson, make the venv with --system-site-packages. "
            "To build elsewhere, name that machine with --target.",
        )
    if failed == "setting":
        return InputError(*result["refusal"])
    if failed == "shape input":
        flags = " ".join(f"--set {shlex.quote(name)}=VALUE" for name in result["inputs"])
        return ConversionError(
            f"the values of input {listing(result['inputs'])} decide shapes inside the model.", f"Fix them:  {flags}"
        )
    if failed != "parse":
        errors = [first_cause(errors)]
    lines = dict.fromkeys(f"{_subject(error)}: {_readable(error['text'])}." for error in errors)
    verb = {"parse": "can't parse", "build": "can't build", "crash": "crashed on"}[failed]
    cause = f"TensorRT {verb}" + (" " if len(lines) == 1 else ":\n  ") + "\n  ".join(lines)
    return NodeError(cause, [source_name(error["node"]) for error in errors if error["node"]])


def first_cause(errors: list[dict[str, Any]]) -> dict[str, Any]:
    """Without a GPU, later errors are often about CUDA and mislead."""
    return next((each for each in errors if "CUDA" not in each["text"]), {"text": "it gives no reason", "node": None})


def _subject(message: dict[str, Any]) -> str:
    if not message["node"]:
        return "the model"
    return f"node '{source_name(message['node'])}'" + (f" (ONNX {message['op']})" if message.get("op") else "")


def _readable(message: str) -> str:
    return first_line(re.sub(r" In \w+ at \S+:\d+", "", " ".join(message.split())), 400)
