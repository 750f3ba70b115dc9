"""What the doubles of TensorRT share. An engine is the ONNX file with its settings, and ONNX Runtime runs it."""

import os
import pickle
from typing import NamedTuple

import numpy as np
import onnx
from device import ALIGNMENT, GPU, STREAM
from mirror import VERSION, Mirror, real
from plain_session import plain_session

_MAGIC = b"ftrt"  # how a real engine file starts
_TYPES = {"float32": "FLOAT", "float64": "FLOAT", "float16": "HALF"}
_NEEDS_THE_HOST = {"NonZero", "Loop", "If"}  # TensorRT waits for the GPU in the middle of these
REPLAY_MILLISECONDS = 1.5


def init_libnvinfer_plugins(logger, namespace):
    return True


class _Tensor(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]  # -1 where it is open


def _tensors(infos):
    tensors = {}
    for each in infos:
        kind = each.type.tensor_type
        shape = tuple(size.dim_value if size.HasField("dim_value") else -1 for size in kind.shape.dim)
        tensors[each.name] = _Tensor(onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type), shape)
    return tensors


class ITensor(Mirror):
    pass


class ILayer(Mirror):
    def get_output(self, index):
        return ITensor()._has(dtype=real.DataType.FLOAT)

    def set_output_type(self, index, dtype):
        pass


def _layer_of(node):
    kinds = {"Cast": "IDENTITY", "Conv": "CONVOLUTION", "Sqrt": "UNARY"}
    return ILayer()._has(name=node.name, type=getattr(real.LayerType, kinds.get(node.op_type, "ELEMENTWISE")))


class INetworkDefinition(Mirror):
    def get_input(self, index):
        return ITensor()._has(name=self._model.graph.input[index].name, is_shape_tensor=False)

    def get_layer(self, index):
        return self._layers[index]


class OnnxParser(Mirror):
    def __init__(self, network, logger):
        self._network = network

    def parse_from_file(self, path):
        model = onnx.load(path)
        layers = [_layer_of(node) for node in model.graph.node]
        self._network._has(_model=model, _layers=layers, num_inputs=len(model.graph.input), num_layers=len(layers))
        return True


class IOptimizationProfile(Mirror):
    def set_shape(self, name, least, tuned, most):
        self._shapes[name] = least, tuned, most


class ITimingCache(Mirror):
    def serialize(self):
        return (self._content or b"cache") + b"+"


class IBuilderConfig(Mirror):
    _profiles = ()

    def set_flag(self, flag):
        self._flags.add(flag.name)

    def clear_flag(self, flag):
        self._flags.discard(flag.name)

    def can_run_on_DLA(self, layer):
        return layer.type in (real.LayerType.CONVOLUTION, real.LayerType.ELEMENTWISE)

    def set_memory_pool_limit(self, pool, size):
        self._workspace = size

    def add_optimization_profile(self, profile):
        corners = [zip(*shapes) for shapes in profile._shapes.values()]
        if not all(0 <= least <= tuned <= most for axes in corners for least, tuned, most in axes):
            return -1
        self._profiles = (*self._profiles, profile._shapes)
        return len(self._profiles) - 1

    def create_timing_cache(self, content):
        return ITimingCache()._has(_content=content)

    def set_timing_cache(self, cache, ignore_mismatch):
        self._cache = cache
        return not cache._content or cache._content.startswith(b"cache")

    def get_timing_cache(self):
        return self._cache


class Builder(Mirror):
    def __init__(self, logger):
        self._has(num_DLA_cores=int(os.environ.get("DLA_CORES", 0)))

    def create_network(self, flags):
        known = real.NetworkDefinitionCreationFlag.__members__
        chosen = {name for name, bit in known.items() if flags & (1 << int(bit))}
        assert "EXPLICIT_BATCH" in chosen or not VERSION.startswith("8"), "the ONNX parser needs an explicit batch"
        return INetworkDefinition()._has(_is_strong="STRONGLY_TYPED" in chosen or VERSION.startswith("11"))

    def create_builder_config(self):
        return IBuilderConfig()._has(_flags={"TF32"}, _workspace=None)

    def create_optimization_profile(self):
        return IOptimizationProfile()._has(_shapes={})

    def build_serialized_network(self, network, config):
        assert not (network._is_strong and config._flags & {"FP16", "INT8"}), "strong typing takes no precision flag"
        inputs = _tensors(network._model.graph.input)
        open_inputs = {name for name, tensor in inputs.items() if -1 in tensor.shape}
        assert config._profiles and all(set(profile) == open_inputs for profile in config._profiles)
        if monitor := vars(config).get("progress_monitor"):
            monitor.phase_start("Building", None, 2)
            assert all(monitor.step_complete("Building", step) for step in range(2))
            monitor.phase_finish("Building")
        built = {
            "version": VERSION,
            "onnx": network._model.SerializeToString(),
            "profiles": list(config._profiles),
            "is_strong": network._is_strong,
            "flags": config._flags,
            "workspace": config._workspace,
            "dla": vars(config).get("DLA_core"),
            "capabilities": vars(config).get("_capabilities"),
            "pinned": [layer.name for layer in network._layers if "precision" in vars(layer)],
        }
        return _MAGIC + pickle.dumps(built)


class IExecutionContext(Mirror):
    _changes = 0  # to its shapes and addresses
    _changes_at_last_run = None
    _profile = 0

    def set_optimization_profile_async(self, number, stream):
        """As NvInferRuntime.h has it: switch first, on the stream that runs the engine, and then set every shape."""
        assert stream == STREAM and not GPU.capture
        if not 0 <= number < len(self._engine._built["profiles"]):
            raise RuntimeError("Error in set optimization profile async.")
        self._changes += 1
        self._profile, self._shapes, self._addresses, self._allocators = number, {}, {}, {}
        GPU.counts["profile switches"] += 1
        return True

    def set_input_shape(self, name, shape):
        self._changes += 1
        declared = self._engine._inputs[name].shape
        least, _, most = self._engine._built["profiles"][self._profile].get(name, (declared,) * 3)
        self._shapes[name] = shape
        return len(shape) == len(least) and all(a <= size <= b for a, size, b in zip(least, shape, most))

    def infer_shapes(self):
        try:
            self._inferred = self._run({name: np.zeros(shape) for name, shape in self._shapes.items()})
        except Exception:
            self._engine._logger.log(real.ILogger.ERROR, "dimensions not compatible for elementwise")
            raise RuntimeError("infer_shapes error code: -1") from None
        return [name for name in self._engine._inputs if name not in self._shapes]

    def get_tensor_shape(self, name):
        declared = self._engine._outputs[name].shape
        return real.Dims(declared if self._engine._varies else self._inferred[name].shape)

    def set_tensor_address(self, name, address):
        self._changes += 1
        self._addresses[name] = address
        return address != 0 and address % ALIGNMENT == 0

    def set_output_allocator(self, name, allocator):
        self._allocators[name] = allocator
        return True

    def execute_async_v3(self, stream):
        if stream != STREAM or set(self._engine._tensors) - set(self._addresses) - set(self._allocators):
            return False
        if set(self._engine._inputs) - set(self._shapes):
            return False
        shapes, addresses = dict(self._shapes), dict(self._addresses)
        GPU.profiles_run.append(self._profile)
        GPU.counts["enqueues"] += 1
        if GPU.capture:
            return self._capture(shapes, addresses)
        GPU.later(lambda: self._execute(shapes, addresses), self._milliseconds())
        self._changes_at_last_run = self._changes
        if self._allocators:  # TensorRT waits for the lengths before it returns
            GPU.synchronise()
        return True

    def _milliseconds(self):
        return 2

    def _capture(self, shapes, addresses):
        """As the developer guide has it: run once after each change, and never replay after the next."""
        if not self._engine._is_capturable or self._changes != self._changes_at_last_run:
            GPU.capture.is_valid = False
            self._engine._logger.log(real.ILogger.ERROR, "operation not permitted when stream is capturing")
            return False
        changes = self._changes

        def replay():
            assert self._changes == changes, "a graph was replayed after its context had changed"
            self._execute(shapes, addresses)

        GPU.later(replay, REPLAY_MILLISECONDS)
        return True

    def _execute(self, shapes, addresses):
        GPU.launches += 1
        feeds = {}
        for name, shape in shapes.items():
            dtype = self._engine._bound_type(name)
            content = GPU.read(addresses[name], int(np.prod(shape)) * dtype.itemsize)
            feeds[name] = np.frombuffer(content, dtype).reshape(shape)
        for name, array in self._run(feeds).items():
            # FAULT is a factor, with which a test makes the engine wrong. FAULTY_PROFILE keeps that to one profile.
            if "FAULT" in os.environ and int(os.environ.get("FAULTY_PROFILE", self._profile)) == self._profile:
                array = array * float(os.environ["FAULT"])
            content = array.astype(self._engine._bound_type(name)).tobytes()
            if allocator := self._allocators.get(name):
                if VERSION.startswith("8"):
                    addresses[name] = allocator.reallocate_output(name, None, len(content), ALIGNMENT)
                else:
                    addresses[name] = allocator.reallocate_output_async(name, None, len(content), ALIGNMENT, STREAM)
                allocator.notify_shape(name, real.Dims(array.shape))
            GPU.write(addresses[name], content)

    def _run(self, feeds):
        typed = {name: np.asarray(array, self._engine._inputs[name].dtype) for name, array in feeds.items()}
        return dict(zip(self._engine._outputs, self._session.run(None, typed)))


class ICudaEngine(Mirror):
    num_io_tensors = None
    _context_class = IExecutionContext

    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_mode(self, name):
        return real.TensorIOMode.INPUT if name in self._inputs else real.TensorIOMode.OUTPUT

    def get_tensor_dtype(self, name):
        dtype = self._tensors[name].dtype.name
        return getattr(real.DataType, _TYPES.get(dtype, dtype.upper()))

    def get_tensor_shape(self, name):
        return real.Dims(self._tensors[name].shape)

    def get_tensor_profile_shape(self, name, profile):
        return list(map(real.Dims, self._built["profiles"][profile][name]))

    def create_execution_context(self):
        session = plain_session(self._built["onnx"])
        return self._context_class()._has(_engine=self, _session=session, _shapes={}, _addresses={}, _allocators={})

    def _bound_type(self, name):
        dtype = self._tensors[name].dtype
        return np.dtype("float32") if dtype == "float64" else dtype


class Runtime(Mirror):
    _engine_class = ICudaEngine

    def __init__(self, logger):
        self._logger = logger

    def deserialize_cuda_engine(self, content):
        is_ours = content.startswith(_MAGIC + pickle.PROTO)
        built = pickle.loads(content.removeprefix(_MAGIC)) if is_ours else {}
        if built.get("version") != VERSION:
            return self._logger.log(real.ILogger.ERROR, "The engine plan file is not compatible with this version")
        graph = onnx.load_from_string(built["onnx"]).graph
        inputs, outputs = _tensors(graph.input), _tensors(graph.output)
        has_data_lengths = any(node.op_type == "NonZero" for node in graph.node)
        engine = self._engine_class()._has(_built=built, _inputs=inputs, _outputs=outputs, _tensors=inputs | outputs)
        engine._has(_is_capturable=not any(node.op_type in _NEEDS_THE_HOST for node in graph.node))
        engine._has(num_optimization_profiles=len(built["profiles"]))
        return engine._has(num_io_tensors=len(engine._tensors), _varies=has_data_lengths, _logger=self._logger)
