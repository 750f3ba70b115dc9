"""The process that runs TensorRT. Its parser can crash, which must not take the conversion with it.

It reads one line of JSON from stdin, and writes its result as JSON to the file named there.
"""

from __future__ import annotations

import json
import os
import re
import sys
import threading
from pathlib import Path
from typing import Any


def build(request: dict[str, Any]) -> dict[str, Any]:
    try:
        import tensorrt_rtx as trt
    except (ImportError, OSError) as error:
        return {"failed": "import", "errors": [{"text": str(error)}]}

    result: dict[str, Any] = {"version": trt.__version__, "errors": [], "warnings": [], "nodes": []}
    logger = _logger(trt, result)
    builder = trt.Builder(logger)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(request["onnx"]):
        return result | {"failed": "parse", "errors": _parser_errors(parser, result["errors"])}
    logger.is_parsing = False
    print("parsed", file=sys.stderr, flush=True)
    if "until" in request:
        _end_at(network, set(request["until"]))

    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    if shape_inputs := [tensor.name for tensor in inputs if tensor.is_shape_tensor]:
        return result | {"failed": "shape input", "inputs": shape_inputs}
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
    return result


def _logger(trt: Any, result: dict[str, Any]) -> Any:
    """Return a logger that keeps each warning and error with the node that it is about."""

    class Logger(trt.ILogger):
        is_parsing = True

        def log(self, severity: Any, message: str) -> None:
            nodes = result["nodes"]
            if self.is_parsing and (found := re.search(r"Parsing node: (.*) \[(\w+)\]", message)):
                nodes.append(found.groups())
                print("node:", json.dumps(nodes[-1]), file=sys.stderr, flush=True)
            if int(severity) <= int(trt.ILogger.WARNING):
                node, op = nodes[-1] if self.is_parsing and nodes else _mentioned(message, dict(nodes))
                kind = "warnings" if severity == trt.ILogger.WARNING else "errors"
                result[kind].append({"text": message, "node": node, "op": op})
            if int(severity) <= int(trt.ILogger.INFO):
                print(f"TensorRT: {message}", file=sys.stderr)

    return Logger()


def _mentioned(message: str, ops: dict[str, str]) -> tuple[str | None, str | None]:
    """TensorRT names its own layers and tensors by adding to a node's name after an underscore."""
    # A fused group is named by its first and last nodes, neither of which need be at fault.
    for word in re.findall(r"[\w./#-]+", message) if "ForeignNode" not in message else ():
        word = word.rstrip(".")
        while word and word not in ops:
            word = word.rpartition("_")[0]
        if word:
            return word, ops[word]
    return None, None


def _parser_errors(parser: Any, logged: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The parser's own text is often a bare assertion, where the log has the reason."""
    reasons = {each["node"]: each["text"] for each in reversed(logged) if "Error Code" in each["text"]}
    errors = map(parser.get_error, range(parser.num_errors))
    return [
        {"text": reasons.get(each.node_name(), each.desc()), "node": each.node_name(), "op": each.node_operator()}
        for each in errors
    ]


def _end_at(network: Any, nodes: set[str]) -> None:
    """Make the network return what these nodes compute, and no more. A loop or a branch is kept whole or not at all."""
    for output in [network.get_output(index) for index in range(network.num_outputs)]:
        network.unmark_output(output)
    ends, inner = {}, set[str]()
    for layer in map(network.get_layer, range(network.num_layers)):
        read = [tensor.name for tensor in map(layer.get_input, range(layer.num_inputs)) if tensor is not None]
        made = list(map(layer.get_output, range(layer.num_outputs)))
        kind = layer.type.name
        if kind in ("RECURRENCE", "ITERATOR", "CONDITIONAL_INPUT") or (
            "_OUTPUT" not in kind and inner.intersection(read)
        ):
            inner.update(tensor.name for tensor in made)
        elif made and made[0].name in nodes:  # a node and its first result have one name
            ends[made[0].name] = made[0]
    for tensor in ends.values():
        network.mark_output(tensor)


def _exit_with_parent() -> None:
    """The parent holds our stdin open for as long as it lives."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    asked = json.loads(sys.stdin.readline())
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    Path(asked["result"]).write_text(json.dumps(build(asked)))
