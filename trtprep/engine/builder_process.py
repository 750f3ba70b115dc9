"""The process that runs TensorRT. Its parser can crash, which must not take the conversion with it.

It reads one line of JSON from stdin, and answers in lines of JSON on stdout. It finds out what a
TensorRT can do from its attributes, since TensorRT-RTX has version numbers of its own.
"""

from __future__ import annotations

import ctypes
import importlib
import json
import os
import re
import sys
import threading
from pathlib import Path
from typing import Any


class Refused(Exception):
    """A setting that this TensorRT or this machine can't serve: the cause, and the remedy."""


def tell(kind: str, content: Any = None) -> None:
    sys.stdout.write(f"\n@trtprep {json.dumps([kind, content])}\n")
    sys.stdout.flush()


def answer(request: dict[str, Any]) -> dict[str, Any]:
    """Without an ONNX file in the request, only report the version."""
    try:
        trt = importlib.import_module(request["library"])
    except (ImportError, OSError) as error:
        return {"failed": "import", "errors": [{"text": str(error)}]}
    result = {"version": trt.__version__, "errors": [], "warnings": [], "notices": [], "nodes": []}
    try:
        return result | (_build(trt, request, result) if "onnx" in request else {})
    except Refused as refusal:
        return result | {"failed": "setting", "refusal": refusal.args}
    except OSError as error:
        return result | {"failed": "write", "errno": error.errno, "path": str(error.filename or request["engine"])}


def _build(trt: Any, request: dict[str, Any], result: dict[str, Any]) -> dict[str, Any]:
    if not hasattr(trt, "MemoryPoolType"):
        raise Refused(f"TensorRT {trt.__version__} is too old to build with from here.", "Use the bundle's build.sh.")
    logger = _logger(trt, result)
    for path in request["plugins"]:
        try:
            ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
        except OSError as error:
            raise Refused(f"--plugin: {error}.", "Build the library for this machine and this TensorRT.") from None
    trt.init_libnvinfer_plugins(logger, "")
    try:
        builder = trt.Builder(logger)
    except TypeError:  # how the bindings report that it found no GPU
        reason = "".join(f" ({error['text']})" for error in result["errors"][:1])
        raise Refused(
            f"TensorRT can't start here{reason}.", "It needs a GPU: build on the machine that has it."
        ) from None
    # A DLA can't take a strongly typed network while the precision flags exist.
    flags = trt.NetworkDefinitionCreationFlag
    is_weak = hasattr(trt.BuilderFlag, "FP16") and (request["dla"] is not None or not hasattr(flags, "STRONGLY_TYPED"))
    network = builder.create_network(1 << int(flags.EXPLICIT_BATCH if is_weak else flags.STRONGLY_TYPED))
    config = builder.create_builder_config()
    _configure(trt, builder, config, request)

    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(request["onnx"]):
        return {"failed": "parse", "errors": _parser_errors(parser, result)}
    logger.is_parsing = False
    tell("parsed")
    if "until" in request:
        _end_at(network, set(request["until"]))
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    if shape_inputs := [tensor.name for tensor in inputs if tensor.is_shape_tensor]:
        return {"failed": "shape input", "inputs": shape_inputs}
    if is_weak:
        _allow_precision(trt, network, config, request)
    profile = builder.create_optimization_profile()
    for name, shapes in request["profiles"].items():
        profile.set_shape(name, shapes["min"], shapes["opt"], shapes["max"])
    config.add_optimization_profile(profile)

    cache = _open_cache(trt, config, request, result["notices"])  # it must outlive the build
    if hasattr(trt, "IProgressMonitor"):
        config.progress_monitor = monitor = _monitor(trt)  # noqa: F841 - so must this
    engine = builder.build_serialized_network(network, config)
    if engine is None:
        return {"failed": "build"}
    Path(request["engine"]).write_bytes(engine)
    if cache is not None:
        aside = Path(f"{request['timing_cache']}.{os.getpid()}")
        aside.write_bytes(config.get_timing_cache().serialize())
        aside.replace(request["timing_cache"])
    return {}


def _configure(trt: Any, builder: Any, config: Any, request: dict[str, Any]) -> None:
    config.clear_flag(trt.BuilderFlag.TF32)  # it keeps 10 bits of each factor, which would change the answers
    if request["workspace"]:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, request["workspace"] << 20)
    if request["dla"] is not None:
        if request["dla"] >= builder.num_DLA_cores:
            raise Refused(f"--dla {request['dla']}: this machine has {builder.num_DLA_cores} DLA cores.", "Drop --dla.")
        config.default_device_type, config.DLA_core = trt.DeviceType.DLA, request["dla"]
        config.set_flag(trt.BuilderFlag.GPU_FALLBACK)
    if not (capabilities := request["compute_capabilities"]):
        return
    if not hasattr(trt, "ComputeCapability"):
        raise Refused("--compute-capability is for TensorRT-RTX, and this is classic TensorRT.", "Drop it.")
    known = {name: each for name, each in trt.ComputeCapability.__members__.items() if name.startswith("SM")}
    config.num_compute_capabilities = len(capabilities)
    for index, name in enumerate(capabilities):
        if name not in known or not config.set_compute_capability(known[name], index):
            raise Refused(f"TensorRT-RTX can't build for {name}.", f"Choose from {', '.join(known)}.")


def _allow_precision(trt: Any, network: Any, config: Any, request: dict[str, Any]) -> None:
    """Without strong typing, TensorRT ignores the graph's casts and chooses for itself."""
    if request["precision"] != "fp32":
        config.set_flag(getattr(trt.BuilderFlag, request["precision"].upper()))
    if not (kept := set(request["fp32_nodes"])):
        return
    config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
    for layer in map(network.get_layer, range(network.num_layers)):
        if layer.name in kept and layer.get_output(0).dtype == trt.DataType.FLOAT:
            layer.precision = trt.DataType.FLOAT
            layer.set_output_type(0, trt.DataType.FLOAT)


def _open_cache(trt: Any, config: Any, request: dict[str, Any], notices: list[str]) -> Any:
    if not request["timing_cache"]:
        return None
    if hasattr(trt, "ComputeCapability"):
        notices.append("TensorRT-RTX times nothing while it builds, so --timing-cache has no effect.")
        return None
    path = Path(request["timing_cache"])
    cache = config.create_timing_cache(path.read_bytes() if path.exists() else b"")
    if cache is None or not config.set_timing_cache(cache, False):
        raise Refused(f"'{path}' is no timing cache of this GPU and TensorRT.", "Delete it, or name another file.")
    return cache


def _monitor(trt: Any) -> Any:
    class Monitor(trt.IProgressMonitor):
        steps: dict[str, int] = {}  # noqa: RUF012 - there is only one monitor

        def phase_start(self, name: str, parent: str | None, steps: int) -> None:
            self.steps[name] = steps

        def step_complete(self, name: str, step: int) -> bool:
            if name in list(self.steps)[:2]:  # the phases inside those come and go too fast to read
                tell("progress", f"{name.lower()} {step + 1}/{self.steps[name]}")
            return True

        def phase_finish(self, name: str) -> None:
            self.steps.pop(name, None)

    return Monitor()


def _logger(trt: Any, result: dict[str, Any]) -> Any:
    """Return a logger that keeps each warning and error with the node that it is about."""

    class Logger(trt.ILogger):
        is_parsing = True

        def log(self, severity: Any, message: str) -> None:
            nodes = result["nodes"]
            if self.is_parsing and (found := re.search(r"Parsing node: (.*) \[(\w+)\]", message)):
                nodes.append(found.groups())
                tell("node", nodes[-1])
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


def _parser_errors(parser: Any, result: dict[str, Any]) -> list[dict[str, Any]]:
    """The parser's own text is often a bare assertion, where the log has the reason."""
    reasons = {each["node"]: each["text"] for each in reversed(result["errors"]) if "Error Code" in each["text"]}
    errors = []
    for error in map(parser.get_error, range(parser.num_errors)):
        last = result["nodes"][-1] if result["nodes"] else (None, None)
        node, op = (error.node_name(), error.node_operator()) if hasattr(error, "node_name") else last
        errors.append({"text": reasons.get(node, error.desc()), "node": node, "op": op})
    return errors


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
    del sys.path[0]  # this folder's cuda.py must not hide NVIDIA's package
    asked = json.loads(sys.stdin.readline())
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    tell("result", answer(asked))
