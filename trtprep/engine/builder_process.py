"""The process that runs TensorRT's builder. Its parser can crash, which must not take the conversion with it.

It runs as a script that does not import trtprep. builder_records.py has what it reads and prints.
"""

from __future__ import annotations

import ctypes
import importlib
import json
import os
import re
import sys
import threading
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING or __package__:
    from trtprep.engine import turing
    from trtprep.engine.builder_records import EVENT_MARK, Answer, Event, Failure, Message, OnnxNode, Request
    from trtprep.engine.trt_api import TURING, TrtModule, TrtObject, is_rtx, rtx_capabilities
else:  # run as a script, whose folder is on the path
    import turing
    from builder_records import EVENT_MARK, Answer, Event, Failure, Message, OnnxNode, Request
    from trt_api import TURING, TrtModule, TrtObject, is_rtx, rtx_capabilities

_MIB = 2**20
_LAST_RTX_WITHOUT_INT8 = (1, 5)  # by NVIDIA's support matrices, which list it only for the weights of matrix products
_PHASES_SHOWN = 2  # the outermost ones; those inside them come and go too fast to read
_LAYERS_SHOWN = 8
_NO_WORK = ("CAST", "CONSTANT", "IDENTITY")  # the layer types that TensorRT folds into their neighbours


class _Refused(Exception):
    """A setting that this TensorRT or this machine can't serve."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause)
        self.cause = cause
        self.remedy = remedy


def answer(request: Request) -> Answer:
    """Serve the request in this process."""
    try:
        trt = importlib.import_module(request.library)
    except (ImportError, OSError) as error:
        return Answer(failure=Failure.IMPORT, errors=[Message(str(error))])
    result = Answer(trt.__version__, rtx_capabilities(trt))
    if request.onnx is None:
        return result
    try:
        return _build(trt, request, result)
    except _Refused as refusal:
        return replace(result, failure=Failure.SETTING, errors=[Message(refusal.cause)], remedy=refusal.remedy)
    except OSError as error:
        path = str(error.filename or request.engine)
        return replace(result, failure=Failure.WRITE, errno=error.errno or 0, path=path)


def _tell(event: Event, content: object = None) -> None:
    sys.stdout.write(f"\n{EVENT_MARK}{json.dumps([event, content])}\n")
    sys.stdout.flush()


def _build(trt: TrtModule, request: Request, result: Answer) -> Answer:
    """Write the engine. TensorRT's log is collected in `result` on the way."""
    if not hasattr(trt, "MemoryPoolType"):
        raise _Refused(f"TensorRT {trt.__version__} is too old to build with from here.", "Use the bundle's build.sh.")
    logger = _logger(trt, result)
    _load_plugins(trt, logger, request.plugins)
    builder = _start_builder(trt, logger, result)
    is_weakly_typed = _needs_weak_typing(trt, request)
    flags = trt.NetworkDefinitionCreationFlag
    network = builder.create_network(1 << int(flags.EXPLICIT_BATCH if is_weakly_typed else flags.STRONGLY_TYPED))
    config = builder.create_builder_config()
    _configure(trt, builder, config, request)

    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(request.onnx):
        return replace(result, failure=Failure.PARSE, errors=_parser_errors(parser, result))
    logger.is_parsing = False
    _tell(Event.PARSED)
    if request.only_nodes is not None:
        _cut_network(network, set(request.only_nodes))
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    if shape_inputs := [tensor.name for tensor in inputs if tensor.is_shape_tensor]:
        return replace(result, failure=Failure.SHAPE_INPUT, shape_inputs=shape_inputs)
    if is_weakly_typed:
        _set_precision_flags(trt, network, config, request)
    if is_rtx(trt):
        result.notices += _fit_to_rtx(trt, network, request)
    elif request.precision == "int8" and not getattr(builder, "platform_has_fast_int8", True):
        result.notices.append("This GPU has no fast INT8, so the engine gains nothing from it. Use --precision fp16.")
    if request.dla is not None:
        result.notices += _dla_fallbacks(network, config)
    _add_profiles(builder, config, request)

    # The cache and the monitor must outlive the build, so each has a variable.
    cache = _open_cache(trt, config, request, result.notices)
    if hasattr(trt, "IProgressMonitor"):
        monitor = _monitor(trt)
        config.progress_monitor = monitor
    engine = builder.build_serialized_network(network, config)
    if engine is None:
        return replace(result, failure=Failure.BUILD)
    Path(request.engine).write_bytes(engine)
    if request.timing_cache and cache is not None:
        aside = Path(f"{request.timing_cache}.{os.getpid()}")
        aside.write_bytes(config.get_timing_cache().serialize())
        aside.replace(request.timing_cache)
    return result


def _load_plugins(trt: TrtModule, logger: TrtObject, paths: list[str]) -> None:
    for path in paths:
        try:
            ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
        except OSError as error:
            raise _Refused(f"--plugin: {error}.", "Build the library for this machine and this TensorRT.") from None
    trt.init_libnvinfer_plugins(logger, "")


def _start_builder(trt: TrtModule, logger: TrtObject, result: Answer) -> TrtObject:
    try:
        return trt.Builder(logger)
    except TypeError:  # how the bindings report that it found no GPU
        reason = f" ({result.errors[0].text})" if result.errors else ""
        raise _Refused(
            f"TensorRT can't start here{reason}.", "It needs a GPU: build on the machine that has it."
        ) from None


def _needs_weak_typing(trt: TrtModule, request: Request) -> bool:
    """A strongly typed network takes its precision from the graph, and a weakly typed one from builder flags."""
    if not hasattr(trt.BuilderFlag, "FP16"):
        return False
    # A DLA can't take a strongly typed network while the precision flags exist.
    return request.dla is not None or not hasattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED")


def _configure(trt: TrtModule, builder: TrtObject, config: TrtObject, request: Request) -> None:
    config.clear_flag(trt.BuilderFlag.TF32)  # it keeps 10 bits of each factor, which would change the answers
    if request.workspace:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, request.workspace * _MIB)
    if request.dla is not None:
        if request.dla >= builder.num_DLA_cores:
            raise _Refused(f"--dla {request.dla}: this machine has {builder.num_DLA_cores} DLA cores.", "Drop --dla.")
        config.default_device_type = trt.DeviceType.DLA
        config.DLA_core = request.dla
        config.set_flag(trt.BuilderFlag.GPU_FALLBACK)
    if request.compute_capabilities:
        _set_compute_capabilities(trt, config, request.compute_capabilities)


def _add_profiles(builder: TrtObject, config: TrtObject, request: Request) -> None:
    for number, inputs in enumerate(request.profiles):
        profile = builder.create_optimization_profile()
        for name, shapes in inputs.items():
            profile.set_shape(name, shapes["min"], shapes["opt"], shapes["max"])
        if config.add_optimization_profile(profile) < 0:
            raise _Refused(f"TensorRT turns down the shapes of profile {number}.", "Convert the model again.")


def _set_compute_capabilities(trt: TrtModule, config: TrtObject, names: list[str]) -> None:
    if not is_rtx(trt):
        raise _Refused("--compute-capability is for TensorRT-RTX, and this is classic TensorRT.", "Drop it.")
    known = rtx_capabilities(trt)
    config.num_compute_capabilities = len(names)
    for index, name in enumerate(names):
        if name not in known or not config.set_compute_capability(getattr(trt.ComputeCapability, name), index):
            raise _Refused(f"TensorRT-RTX can't build for {name}.", f"Choose from {', '.join(known)}.")


def _fit_to_rtx(trt: TrtModule, network: TrtObject, request: Request) -> list[str]:
    """Replace what TensorRT-RTX lacks on the GPUs to build for. Return a notice for each thing that costs speed."""
    notices = []
    is_for_turing = TURING in request.compute_capabilities
    if is_for_turing and (count := turing.replace_fp32_products(trt, network)):
        or_fp16 = "--precision fp16 or " if request.precision == "fp32" else ""
        notices.append(
            "TensorRT-RTX has no FP32 matrix product for Turing, so the engine multiplies and sums instead "
            f"({count} in all). For large ones, try {or_fp16}classic TensorRT."
        )
    if request.precision == "int8":
        version = tuple(map(int, trt.__version__.split(".")[:2]))
        instead = "Compare it with --precision fp16 in `trtprep bench`."
        if is_for_turing:
            notices.append(f"TensorRT-RTX has no INT8 convolution for Turing, so INT8 may gain no speed. {instead}")
        elif version <= _LAST_RTX_WITHOUT_INT8:
            notices.append(
                f"TensorRT-RTX {trt.__version__} supports INT8 only for the weights of matrix products, and this model "
                f"has INT8 activations too. Upgrade it. Otherwise INT8 may gain no speed. {instead}"
            )
    return notices


def _dla_fallbacks(network: TrtObject, config: TrtObject) -> list[str]:
    """Return a notice of the layers that TensorRT will run on the GPU, if there are any. It does not say so itself."""
    layers = map(network.get_layer, range(network.num_layers))
    names = [each.name for each in layers if each.type.name not in _NO_WORK and not config.can_run_on_DLA(each)]
    if not names:
        return []
    shown = ", ".join(map(repr, names[:_LAYERS_SHOWN])) + (" and others" if len(names) > _LAYERS_SHOWN else "")
    return [f"TensorRT can't run {len(names)} of the layers on the DLA, so they run on the GPU: {shown}."]


def _set_precision_flags(trt: TrtModule, network: TrtObject, config: TrtObject, request: Request) -> None:
    """Allow the lower precision, and pin the layers that must stay in FP32. Weak typing ignores the graph's casts."""
    if request.precision != "fp32":
        config.set_flag(getattr(trt.BuilderFlag, request.precision.upper()))
    if request.allows_fp16:
        config.set_flag(trt.BuilderFlag.FP16)
    if not request.fp32_nodes:
        return
    config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
    pinned = set(request.fp32_nodes)
    for layer in map(network.get_layer, range(network.num_layers)):
        if layer.name in pinned and layer.get_output(0).dtype == trt.DataType.FLOAT:
            layer.precision = trt.DataType.FLOAT
            layer.set_output_type(0, trt.DataType.FLOAT)


def _open_cache(trt: TrtModule, config: TrtObject, request: Request, notices: list[str]) -> TrtObject | None:
    if not request.timing_cache:
        return None
    if is_rtx(trt):
        notices.append("TensorRT-RTX times nothing while it builds, so --timing-cache has no effect.")
        return None
    path = Path(request.timing_cache)
    cache = config.create_timing_cache(path.read_bytes() if path.exists() else b"")
    if cache is None or not config.set_timing_cache(cache, False):
        raise _Refused(f"'{path}' is no timing cache of this GPU and TensorRT.", "Delete it, or name another file.")
    return cache


def _monitor(trt: TrtModule) -> TrtObject:
    """Return a progress monitor that passes the build's steps on to the parent."""
    step_counts: dict[str, int] = {}  # of the phases that are under way, outermost first

    class Monitor(trt.IProgressMonitor):
        def phase_start(self, name: str, parent: str | None, steps: int) -> None:
            step_counts[name] = steps

        def step_complete(self, name: str, step: int) -> bool:
            if name in list(step_counts)[:_PHASES_SHOWN]:
                _tell(Event.PROGRESS, f"{name.lower()} {step + 1}/{step_counts[name]}")
            return True  # False would cancel the build

        def phase_finish(self, name: str) -> None:
            step_counts.pop(name, None)

    return Monitor()


def _logger(trt: TrtModule, result: Answer) -> TrtObject:
    """Return a logger that keeps each warning and error in `result`, with the node that it is about."""

    class Logger(trt.ILogger):
        is_parsing = True

        def log(self, severity: TrtObject, message: str) -> None:
            nodes = result.nodes
            if self.is_parsing and (found := re.search(r"Parsing node: (.*) \[(\w+)\]", message)):
                nodes.append(OnnxNode(found[1], found[2]))
                _tell(Event.NODE, nodes[-1])
            # The lower the number, the more severe the message.
            if int(severity) <= int(trt.ILogger.WARNING):
                node = nodes[-1] if self.is_parsing and nodes else _node_named_in(message, nodes)
                messages = result.warnings if severity == trt.ILogger.WARNING else result.errors
                messages.append(Message.about(node, message))
            if int(severity) <= int(trt.ILogger.INFO):
                print(f"TensorRT: {message}", file=sys.stderr)

    return Logger()


def _node_named_in(message: str, nodes: list[OnnxNode]) -> OnnxNode | None:
    """TensorRT names its own layers and tensors by adding to a node's name after an underscore."""
    if "ForeignNode" in message:  # a fused group, named by its first and last nodes; neither need be at fault
        return None
    by_name = {node.name: node for node in nodes}
    for word in re.findall(r"[\w./#-]+", message):
        name = word.rstrip(".")
        while name and name not in by_name:
            name = name.rpartition("_")[0]
        if name:
            return by_name[name]
    return None


def _parser_errors(parser: TrtObject, result: Answer) -> list[Message]:
    """The parser's own text is often a bare assertion, so the first reason logged for the node is preferred."""
    reasons: dict[str | None, str] = {}
    for logged in result.errors:
        if "Error Code" in logged.text:
            reasons.setdefault(logged.node, logged.text)
    last_parsed = result.nodes[-1] if result.nodes else None
    errors = []
    for error in map(parser.get_error, range(parser.num_errors)):
        node = OnnxNode(error.node_name(), error.node_operator()) if hasattr(error, "node_name") else last_parsed
        text = reasons.get(node.name if node else None, error.desc())
        errors.append(Message.about(node, text))
    return errors


def _cut_network(network: TrtObject, nodes: set[str]) -> None:
    """Make the network return what these nodes compute, and no more. A loop or a branch is kept whole or not at all."""
    for output in [network.get_output(index) for index in range(network.num_outputs)]:
        network.unmark_output(output)
    new_outputs = {}
    inside_control_flow: set[str] = set()  # such tensors can't be outputs
    for layer in map(network.get_layer, range(network.num_layers)):
        read = [tensor.name for tensor in map(layer.get_input, range(layer.num_inputs)) if tensor is not None]
        made = list(map(layer.get_output, range(layer.num_outputs)))
        enters = layer.type.name in ("RECURRENCE", "ITERATOR", "CONDITIONAL_INPUT")
        leaves = "_OUTPUT" in layer.type.name
        if enters or (inside_control_flow.intersection(read) and not leaves):
            inside_control_flow.update(tensor.name for tensor in made)
        elif made and made[0].name in nodes:  # a node and its first result have one name
            new_outputs[made[0].name] = made[0]
    for tensor in new_outputs.values():
        network.mark_output(tensor)


def _exit_with_parent() -> None:
    """The parent holds our stdin open for as long as it lives."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    del sys.path[0]  # this folder's cuda.py must not hide NVIDIA's package
    asked = Request(**json.loads(sys.stdin.readline()))
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    _tell(Event.ANSWER, asdict(answer(asked)))
