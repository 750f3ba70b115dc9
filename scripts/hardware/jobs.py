"""Turn sweep cases, or a whole model, into one function with its data, and convert that."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf

import trtprep
from hardware.models import Model, decoder_step
from trtprep.bundle.manifest import Manifest, read_manifest

from tests.sweep.rows import Case, Input, Open

_ROWS = 64  # of a whole model's data, which INT8 is calibrated on
_BATCHES = "1..2"


class Job(NamedTuple):
    """What to convert."""

    function: tf.types.experimental.ConcreteFunction
    shapes: dict[str, str]  # as --input takes them
    data: dict[str, np.ndarray]
    outputs: dict[str, str]  # for the pack's contents: the case behind each output name
    layers: object = None  # keeps the function's variables alive
    profiles: tuple[str, ...] = ()  # as --profile takes them


def job_of_cases(cases: Sequence[Case]) -> Job:
    """Put the cases side by side, each with inputs of its own. An output's name starts with its case's op."""
    names = [f"{re.sub(r'[^0-9A-Za-z_]', '_', case.op)}_{number}" for number, case in enumerate(cases)]
    inputs: dict[str, Input] = {}
    data = {}
    for number, case in enumerate(cases):
        for position, each in enumerate(case.inputs):
            inputs[f"x{number}_{position}"] = each
            data[f"x{number}_{position}"] = each.sample(0, position)
    layers: list[dict[str, object]] = [{} for _ in cases]  # a case keeps its Keras layer here from trace to trace

    def call(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
        given, outputs = iter(tensors), {}
        for name, case, made in zip(names, cases, layers):
            tf.compat.v1.get_default_graph().made = made
            results = case.call([next(given) for _ in case.inputs])
            outputs |= {f"{name}_{position}": result for position, result in enumerate(results)}
        return outputs

    specs = [
        tf.TensorSpec([None if isinstance(size, Open) else size for size in each.shape], each.dtype, name)
        for name, each in inputs.items()
    ]
    shapes = {name: "x".join(map(_range, each.shape)) for name, each in inputs.items() if each.shape}
    function = tf.function(call, autograph=False).get_concrete_function(*specs)
    return Job(function, shapes, data, dict(zip(names, map(str, cases))), layers)


def _range(size: int | Open) -> str:
    return f"{min(size.sizes)}..{max(size.sizes)}" if isinstance(size, Open) else str(size)


def job_of_model(model: Model) -> Job:
    random, shape = np.random.default_rng(0), (_ROWS, *model.row_shape)
    rows = random.integers(0, 256, shape) if model.dtype == "uint8" else random.standard_normal(shape)
    spec = tf.TensorSpec([None, *model.row_shape], model.dtype, "x")
    function = tf.function(model.function, autograph=False).get_concrete_function(spec)
    return Job(function, {"x": "x".join([_BATCHES, *map(str, model.row_shape)])}, {"x": rows.astype(model.dtype)}, {})


def job_of_decoder() -> Job:
    """One profile for a prompt with an empty cache, and one for a step. Each gets generated samples."""
    ranks = {"tokens": [None, None, 8], "cache": [2, None, None, 8], "mask": [None, None]}
    specs = [tf.TensorSpec(shape, name=name) for name, shape in ranks.items()]
    function = tf.function(decoder_step, autograph=False).get_concrete_function(*specs)
    shapes = {"tokens": "[batch,new,8]", "cache": "[2,batch,past,8]", "mask": "[batch,past+new]"}
    profiles = (f"batch={_BATCHES},past=0,new=1..6..12", f"batch={_BATCHES},past=1..8..24,new=1")
    return Job(function, shapes, {}, {}, profiles=profiles)


def convert(job: Job, folder: Path, target: str, precision: str = "fp32", validate: bool = True) -> Manifest:
    """Write a bundle without an engine. Raise `TrtprepError` if trtprep does not think that the target builds it."""
    shapes = [f"{name}={shape}" for name, shape in job.shapes.items()]
    with tempfile.TemporaryDirectory() as scratch:
        options: dict[str, object] = {"input": shapes, "profile": job.profiles, "validate": validate}
        if validate and job.data:
            options["data"] = data = Path(scratch, "data.npz")
            np.savez(data, **job.data)
        trtprep.convert(job.function, folder, target=target, precision=precision, until="export", **options)
    manifest = read_manifest(folder)
    if manifest.unbuildable:
        raise trtprep.ConversionError(manifest.unbuildable[0])
    return manifest
