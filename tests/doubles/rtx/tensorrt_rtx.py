"""A double of TensorRT-RTX, for what the real one can't do without a GPU: load an engine and compile its kernels."""

import json
import os

import engine_double
from device import GPU
from engine_double import OnnxParser, init_libnvinfer_plugins  # noqa: F401
from mirror import Mirror, real

__version__ = os.environ.get("RTX_VERSION", real.__version__)
_BY_DEFAULT = ["SM80", "SM86", "SM89", "SM120", "SM121"]


def __getattr__(name):
    is_too_new = name == "CudaGraphStrategy" and __version__.startswith(("1.0.", "1.1."))
    if name.startswith("__") or is_too_new:
        raise AttributeError(name)
    return getattr(real, name)


class IBuilderConfig(engine_double.IBuilderConfig):
    def set_compute_capability(self, capability, index):
        self._capabilities.append(capability.name)
        return index < self.num_compute_capabilities


class Builder(engine_double.Builder):
    def create_builder_config(self):
        return IBuilderConfig()._has(_flags={"TF32"}, _workspace=None, _capabilities=[])


class IRuntimeCache(Mirror):
    def deserialize(self, content):
        stored = json.loads(content)  # raises on damage, which must never get this far
        is_for_this_gpu = tuple(stored["gpu"]) == GPU.capability
        if is_for_this_gpu:
            self._kernels.update(stored["kernels"])
        return is_for_this_gpu

    def serialize(self):
        return json.dumps({"gpu": GPU.capability, "kernels": sorted(self._kernels)}).encode()


class IRuntimeConfig(Mirror):
    def create_runtime_cache(self):
        return IRuntimeCache()._has(_kernels=set())

    def set_runtime_cache(self, cache):
        self._kernels = cache._kernels
        return True

    def _compile(self, kernel):
        if kernel not in self._kernels:
            self._kernels.add(kernel)
            GPU.compiled.append(kernel)


class IExecutionContext(engine_double.IExecutionContext):
    def is_stream_capturable(self, stream):
        return self._engine._is_capturable

    def execute_async_v3(self, stream):
        assert not GPU.capture, "a graph from outside would keep the general kernels for ever"
        strategy = self._config.dynamic_shapes_kernel_specialization_strategy
        GPU.strategy = strategy.name
        self._config._compile(f"for {list(self._shapes.values())}")
        GPU.counts["replays"] += self._replays()
        return super().execute_async_v3(stream)

    def _replays(self):
        """It captures by itself, again after each change, and runs as usual what it can't capture."""
        return self._has_graphs and self._engine._is_capturable and self._changes == self._changes_at_last_run

    def _milliseconds(self):
        return engine_double.REPLAY_MILLISECONDS if self._replays() else super()._milliseconds()


class ICudaEngine(engine_double.ICudaEngine):
    _context_class = IExecutionContext

    def create_runtime_config(self):
        lazy = real.DynamicShapesKernelSpecializationStrategy.LAZY
        config = IRuntimeConfig()._has(_kernels=set(), dynamic_shapes_kernel_specialization_strategy=lazy)
        return config._has(cuda_graph_strategy=real.CudaGraphStrategy.DISABLED)

    def create_execution_context(self, config=None):
        config = config or self.create_runtime_config()
        config._compile("for any shape")
        has_graphs = config.cuda_graph_strategy == real.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        return super().create_execution_context()._has(_config=config, _has_graphs=has_graphs)


class Runtime(engine_double.Runtime):
    _engine_class = ICudaEngine

    def deserialize_cuda_engine(self, content):
        engine = super().deserialize_cuda_engine(content)
        major, minor = GPU.capability
        if engine and f"SM{major}{minor}" not in (engine._built["capabilities"] or _BY_DEFAULT):
            return self._logger.log(real.ILogger.ERROR, "The engine is for another compute capability")
        return engine
