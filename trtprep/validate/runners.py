"""Run what a stage made. Each runner returns, for each tensor asked for, its value on each sample."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trtprep.graph.ir import Value
from trtprep.graph.model import Model
from trtprep.tfbridge.graph_def import run_model
from trtprep.tfbridge.kernels import RunError
from trtprep.validate.samples import Sample

Results = list[list[np.ndarray]]
_DTYPES = {"tensor(int32)": "int32", "tensor(int64)": "int64", "tensor(float)": "float32"}


def run_graph(model: Model, samples: Sequence[Sample], values: Sequence[Value]) -> Results:
    return list(map(list, zip(*run_model(model, all_feeds(model, samples), values))))


def all_feeds(model: Model, samples: Sequence[Sample]) -> list[dict[str, np.ndarray]]:
    stored = {name: weights.load() for name, weights in model.constants.items()}
    return [{name: (stored | sample.feeds)[name] for name in model.inputs} for sample in samples]


def run_onnx(path: Path, model: Model, samples: Sequence[Sample], names: Sequence[str]) -> Results:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    # The file is under test, not what ONNX Runtime would make of it.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    try:
        runner = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        # An input that TensorRT can't bind has a wider type in the file.
        types = {each.name: _DTYPES.get(each.type) for each in runner.get_inputs()}
        feeds = [
            {name: np.asarray(each[name], dtype) for name, dtype in types.items()} for each in all_feeds(model, samples)
        ]
        return list(map(list, zip(*(runner.run(list(names), feed) for feed in feeds))))
    except Exception as error:  # its exceptions share no base class
        failure = RunError(error)
        failure.lacks_kernel = False  # a file that does not run is never excused
        raise failure from None
