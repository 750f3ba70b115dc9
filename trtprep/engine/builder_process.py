"""The process that runs TensorRT. Its parser can crash, which must not take the conversion with it.

It reads one line of JSON from stdin, and writes its result as JSON to the file named there.
"""

from __future__ import annotations

import json
import os
import sys
import threading
from pathlib import Path
from typing import Any


def build(request: dict[str, Any]) -> dict[str, Any]:
    try:
        import tensorrt_rtx as trt
    except (ImportError, OSError) as error:
        return {"failed": "import", "errors": [str(error)]}

    result: dict[str, Any] = {"version": trt.__version__, "errors": [], "warnings": []}

    class Logger(trt.ILogger):
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.WARNING):
                result["warnings" if severity == trt.ILogger.WARNING else "errors"].append(message)
            if int(severity) <= int(trt.ILogger.INFO):
                print(f"TensorRT: {message}", file=sys.stderr)

    logger = Logger()
    builder = trt.Builder(logger)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(request["onnx"]):
        first = parser.get_error(0)
        logged = [text for text in result["errors"][:1] if "API Usage Error" in text or "Error Code" in text]
        return result | {
            "failed": "parse",
            "node": first.node_name(),
            "op": first.node_operator(),
            "errors": [*logged, first.desc()],
        }

    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    outputs = [network.get_output(index) for index in range(network.num_outputs)]
    if shape_inputs := [tensor.name for tensor in inputs if tensor.is_shape_tensor]:
        return result | {"failed": "shape input", "errors": shape_inputs}
    profile = builder.create_optimization_profile()
    for tensor in inputs:
        if shapes := request["profiles"].get(tensor.name):
            profile.set_shape(tensor.name, shapes["min"], shapes["opt"], shapes["max"])
    config = builder.create_builder_config()
    config.add_optimization_profile(profile)
    engine = builder.build_serialized_network(network, config)
    if engine is None:
        return result | {"failed": "build"}
    try:
        Path(request["engine"]).write_bytes(engine)
    except OSError as error:
        return result | {"failed": "write", "errno": error.errno}
    return result | {"itemsizes": {tensor.name: tensor.dtype.itemsize for tensor in (*inputs, *outputs)}}


def _exit_with_parent() -> None:
    """The parent holds our stdin open for as long as it lives."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    asked = json.loads(sys.stdin.readline())
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    Path(asked["result"]).write_text(json.dumps(build(asked)))
