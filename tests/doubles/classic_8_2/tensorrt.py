"""A double of TensorRT 8.2's runtime, whose bindings are on no registry. It loads what the stand-in trtexec built.

It has only names that python/src/infer/pyCore.cpp has on NVIDIA's branch release/8.2, and keeps to the contract in that
branch's NvInferRuntime.h. It runs on Python 3.6, so the model runs in a newer Python: the one that BRIDGE_PYTHON names.
"""

import enum
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
from device import ALIGNMENT, GPU, STREAM

__version__ = "8.2.1.9"
DataType = enum.Enum(
    "DataType", {"FLOAT": "float32", "HALF": "float16", "INT8": "int8", "INT32": "int32", "BOOL": "bool"}
)
RUNTIMES = []


def init_libnvinfer_plugins(logger, namespace):
    return True


class ILogger:
    ERROR = 1


class _InvalidDims:
    """Dims whose nbDims is -1. Python refuses that as a length."""

    def __len__(self):
        return -1

    def __getitem__(self, index):
        raise IndexError(index)


class Runtime:
    __slots__ = ("DLA_core", "_logger")

    def __init__(self, logger):
        self._logger = logger
        RUNTIMES.append(self)

    def deserialize_cuda_engine(self, content):
        try:
            return ICudaEngine(json.loads(content), self._logger)
        except ValueError:
            return self._logger.log(ILogger.ERROR, "The engine plan file is not compatible with this version")


class ICudaEngine:
    def __init__(self, built, logger):
        self._logger, self._profiles = logger, built["profiles"]
        command = [os.environ.get("BRIDGE_PYTHON", sys.executable), "-m", "bridge", built["onnx_path"]]
        here = str(Path(__file__).parent.parent)
        self._bridge = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=here)
        self._inputs, outputs = pickle.load(self._bridge.stdout)
        self._tensors = self._inputs + outputs  # the name, type and shape of each
        self.num_optimization_profiles = len(self._profiles)
        self.num_bindings = len(self._tensors) * len(self._profiles)

    def __del__(self):
        self._bridge.communicate()

    def _tensor(self, index):
        assert 0 <= index < self.num_bindings
        return self._tensors[index % len(self._tensors)]

    def _run(self, feeds):
        pickle.dump({name: (a.dtype.name, a.shape, a.tobytes()) for name, a in feeds.items()}, self._bridge.stdin, 2)
        self._bridge.stdin.flush()
        return pickle.load(self._bridge.stdout)

    def get_binding_name(self, index):
        profile = index // len(self._tensors)
        return self._tensor(index)[0] + (f" [profile {profile}]" if profile else "")

    def binding_is_input(self, index):
        return self._tensor(index) in self._inputs

    def get_binding_dtype(self, index):
        return DataType(self._tensor(index)[1])

    def get_binding_shape(self, index):
        return self._tensor(index)[2]

    def get_profile_shape(self, profile_index, binding):
        assert binding // len(self._tensors) in (0, profile_index), "the binding is another profile's"
        return [self._profiles[profile_index][corner][self._tensor(binding)[0]] for corner in ("min", "opt", "max")]

    def create_execution_context(self):
        return IExecutionContext(self)


class IExecutionContext:
    def __init__(self, engine):
        self._engine = engine
        self._start(0)

    def _start(self, profile):
        count = len(self._engine._tensors)
        self._profile, self._own = profile, range(profile * count, (profile + 1) * count)
        self._shapes = {name: shape for name, _, shape in self._engine._inputs if -1 not in shape}

    def set_optimization_profile_async(self, profile_index, stream_handle):
        if stream_handle != STREAM or not 0 <= profile_index < self._engine.num_optimization_profiles:
            raise RuntimeError("Error in set optimization profile async.")
        GPU.counts["profile switches"] += 1
        self._start(profile_index)
        return True

    def set_binding_shape(self, binding, shape):
        if binding not in self._own:
            return False
        least, _, most = self._engine.get_profile_shape(self._profile, binding)
        self._shapes[self._engine._tensor(binding)[0]] = shape
        return len(shape) == len(least) and all(a <= size <= b for a, size, b in zip(least, shape, most))

    def get_binding_shape(self, binding):
        assert binding in self._own, "the binding is another profile's"
        zeros = {name: np.zeros(self._shapes[name], dtype) for name, dtype, _ in self._engine._inputs}
        outputs = self._engine._run(zeros)
        if outputs is None:
            self._engine._logger.log(ILogger.ERROR, "dimensions not compatible for elementwise")
            return _InvalidDims()
        return outputs[self._engine._tensor(binding)[0]][1]

    def execute_async_v2(self, bindings, stream_handle):
        if stream_handle != STREAM or len(bindings) != self._engine.num_bindings:
            return False
        addresses = {self._engine._tensor(index)[0]: bindings[index] for index in self._own}
        if len(self._shapes) < len(self._engine._inputs) or any(not a or a % ALIGNMENT for a in addresses.values()):
            return False
        shapes = dict(self._shapes)
        GPU.profiles_run.append(self._profile)
        GPU.later(lambda: self._execute(shapes, addresses), 2)
        return True

    def _execute(self, shapes, addresses):
        GPU.launches += 1
        feeds = {}
        for name, dtype, _ in self._engine._inputs:
            size = int(np.prod(shapes[name])) * np.dtype(dtype).itemsize
            feeds[name] = np.ndarray(shapes[name], dtype, GPU.read(addresses[name], size))
        for name, (dtype, shape, content) in self._engine._run(feeds).items():
            array = np.ndarray(shape, dtype, content)
            if "FAULT" in os.environ:  # a factor, with which a test makes the engine wrong
                array = (array * float(os.environ["FAULT"])).astype(dtype)
            GPU.write(addresses[name], array.tobytes())
