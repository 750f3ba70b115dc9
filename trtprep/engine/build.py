"""Build an engine from an ONNX file, in a child process."""

from __future__ import annotations

import bisect
import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trtprep.engine.failures import explain, first_cause, refuse_changed_model
from trtprep.errors import ConversionError, first_line
from trtprep.report.model import Stage, Tensor

_CHILD = Path(__file__).with_name("builder_process.py")


def build_engine(onnx_path: Path, engine_path: Path, tensors: Sequence[Tensor], stage: Stage) -> str:
    """Write the engine, and return the version of TensorRT that built it."""
    profiles = {tensor.name: tensor.profile for tensor in tensors if tensor.profile}
    request = {"onnx": str(onnx_path), "engine": str(engine_path), "profiles": profiles}
    result = _run_child(request)
    if result.get("failed") == "write":
        raise OSError(result["errno"], os.strerror(result["errno"]), str(engine_path))
    if result.get("failed") in ("build", "crash") and not first_cause(result["errors"])["node"]:
        result["errors"] = [first_cause(result["errors"]) | _first_bad_node(request, result)]
    if "failed" in result:
        raise explain(result)
    refuse_changed_model(result["warnings"])
    for tensor in tensors:
        if tensor.dtype == "float64":
            stage.notice(f"TensorRT has no {tensor.dtype}: in the engine, '{tensor.name}' has 32 bits.")
    return str(result["version"])


def _first_bad_node(request: dict[str, Any], result: dict[str, Any]) -> dict[str, Any]:
    """Build ever shorter starts of the network, to find the node at which it begins to fail in the same way."""
    nodes = result.get("nodes", [])

    def fails(last: int) -> bool:
        return bool(
            _run_child(request | {"until": [node for node, _ in nodes[: last + 1]]}).get("failed") == result["failed"]
        )

    first = bisect.bisect_left(range(len(nodes)), True, key=fails)
    return dict(zip(("node", "op"), nodes[first])) if first < len(nodes) else {}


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
        if code == 0:
            return dict(json.loads(result.read_text()))
    if -code == signal.SIGKILL:
        raise ConversionError("TensorRT was killed (SIGKILL).", "It probably ran out of memory: use smaller shapes.")
    # The child names each node before it parses it, and says when it has parsed them all.
    nodes = [json.loads(line[6:]) for line in printed.splitlines() if line.startswith("node: ")]
    how = signal.Signals(-code).name if code < 0 else first_line(printed.strip().rpartition("\n")[2])
    node, op = nodes[-1] if nodes and "\nparsed\n" not in printed else (None, None)
    return {"failed": "crash", "errors": [{"text": how, "node": node, "op": op}], "nodes": nodes}
