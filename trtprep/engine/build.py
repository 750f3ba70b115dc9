"""Build an engine from an ONNX file, in a child process."""

from __future__ import annotations

import json
import logging
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trtprep.errors import ConversionError, first_line, listing
from trtprep.report.model import Stage, Tensor

_CHILD = Path(__file__).with_name("builder_process.py")
_CUT_IT_OFF = "Cut that part off with --input or --output. With --until export you get the ONNX file alone."
# TensorRT only warns of these, and builds an engine that is wrong or can't run.
_FATAL_WARNINGS = {
    "not self-consistent": "Narrow the shapes with --batch or --input NAME=SHAPE.",
    "Was not able to infer kOPT": "A tensor's length depends on the data. Cut before it with --output.",
    "Defaulting to INT8": "Export the model without its fake quantisation, or use --until export.",
}


def build_engine(onnx_path: Path, engine_path: Path, tensors: Sequence[Tensor], stage: Stage) -> str:
    """Write the engine, and return the version of TensorRT that built it."""
    profiles = {tensor.name: tensor.profile for tensor in tensors if tensor.profile}
    result = _run_child({"onnx": str(onnx_path), "engine": str(engine_path), "profiles": profiles})
    if "failed" in result:
        raise _explain(result, engine_path)
    for words, remedy in _FATAL_WARNINGS.items():
        if warning := next((text for text in result["warnings"] if words in text), None):
            raise ConversionError(
                f"TensorRT would build an engine that can't be trusted: {_readable(warning)}.", remedy
            )
    for tensor in tensors:
        if result["itemsizes"].get(tensor.name, np.dtype(tensor.dtype).itemsize) != np.dtype(tensor.dtype).itemsize:
            stage.notice(f"TensorRT has no {tensor.dtype}: in the engine, '{tensor.name}' has 32 bits.")
    return str(result["version"])


def _run_child(request: dict[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(dir=Path(request["engine"]).parent) as folder:
        result = Path(folder, "result.json")
        log = Path(folder, "log")
        with (
            log.open("wb") as noise,
            subprocess.Popen([sys.executable, _CHILD], stdin=subprocess.PIPE, stdout=noise, stderr=noise) as child,
        ):
            assert child.stdin
            try:
                child.stdin.write(json.dumps(request | {"result": str(result)}).encode() + b"\n")
                child.stdin.flush()
                code = child.wait()
            finally:
                child.kill()
        printed = log.read_text(errors="replace")
        logging.getLogger(__name__).debug("%s", printed)
        if code != 0:
            how = signal.Signals(-code).name if code < 0 else first_line(printed.strip().rpartition("\n")[2])
            advice = "It probably ran out of memory: use smaller shapes." if -code == signal.SIGKILL else _CUT_IT_OFF
            raise ConversionError(f"TensorRT crashed while building the engine ({how}).", advice)
        return dict(json.loads(result.read_text()))


def _explain(result: dict[str, Any], engine_path: Path) -> Exception:
    errors = result["errors"]
    if result["failed"] == "write":
        return OSError(result["errno"], os.strerror(result["errno"]), str(engine_path))
    if result["failed"] == "import":
        return ConversionError(
            f"TensorRT-RTX can't be loaded here ({first_line(errors[0])}).",
            "On x86-64, run `pip install tensorrt-rtx-cu12`. Elsewhere, use --until export.",
        )
    if result["failed"] == "shape input":
        flags = " ".join(f"--set {shlex.quote(name)}=VALUE" for name in errors)
        return ConversionError(
            f"the values of input {listing(errors)} decide shapes inside the model.", f"Fix them:  {flags}"
        )
    # Without a GPU, later errors are often about CUDA and mislead.
    reason = _readable(next((text for text in errors if "CUDA" not in text), "it gives no reason"))
    subject = f"node '{result['node']}' (ONNX {result['op']})" if result.get("node") else "the model"
    return ConversionError(f"TensorRT can't {result['failed']} {subject}: {reason}.", _CUT_IT_OFF)


def _readable(message: str) -> str:
    return first_line(re.sub(r" In \w+ at \S+:\d+", "", " ".join(message.split())), 400)
