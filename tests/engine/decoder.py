"""A bundle like a decoder's, written by hand: a prompt with an empty cache in one profile, and one step in another.

The cache has its batch on axis 1, and the mask is as long as the cache and the new tokens together.
"""

import contextlib

import numpy as np
import onnx

from trtprep.bundle.folder import Bundle
from trtprep.bundle.manifest import Manifest
from trtprep.commands.steps.run import empty_report
from trtprep.handoff.build_script import add_script
from trtprep.options.profile import corner_shapes
from trtprep.options.shapes import Range
from trtprep.report.model import Tensor

_MODEL = """<ir_version: 8, opset_import: ["": 13]>
decoder (float[batch, new, 4] tokens, float[2, batch, past, 4] cache, float[batch, all] mask)
    => (float[2, batch, 4] summary, float[2, batch, all, 4] present, float[2, batch, past, 4] aged)
    <int64[1] first = {0}, int64[1] second = {2}, int64[1] last = {-1}> {
    keys = Unsqueeze(tokens, first)
    values = Neg(keys)
    added = Concat<axis = 0>(keys, values)
    present = Concat<axis = 2>(cache, added)
    shares = Unsqueeze(mask, last)
    masked = Mul(present, shares)
    summary = ReduceSum<keepdims = 0>(masked, second)
    aged = Neg(cache)
}"""
_AXES = {"tokens": ["batch", "new", 4], "cache": [2, "batch", "past", 4], "mask": ["batch", "past+new"]}
PROMPT = {"batch": Range(1, 1, 4), "new": Range(1, 8, 16), "past": Range.of(0)}
STEP = {"batch": Range(1, 1, 4), "new": Range.of(1), "past": Range(1, 10, 31)}
ANY = {"batch": Range(1, 1, 4), "new": Range(1, 8, 16), "past": Range(0, 0, 31)}


def feeds(batch, new, past):
    random = np.random.default_rng([batch, new, past])
    shapes = {"tokens": (batch, new, 4), "cache": (2, batch, past, 4), "mask": (batch, past + new)}
    return {name: random.random(shape, "float32") for name, shape in shapes.items()}


def answers(tokens, cache, mask):
    present = np.concatenate([cache, np.stack([tokens, -tokens])], 2)
    return {"summary": (present * mask[..., None]).sum(2), "present": present, "aged": -cache}


def manifest(target="trt10", profiles=(PROMPT, STEP)):
    inputs = []
    for name, axes in _AXES.items():
        tensor = Tensor(name, "float32", [-1 if isinstance(axis, str) else axis for axis in axes], _shapes(axes, ANY))
        tensor.profiles = [_shapes(axes, sizes) for sizes in profiles]
        for position, axis in enumerate(axes):
            if isinstance(axis, str):
                tensor.ties += [{"axis": position, "size": size, "offset": 0} for size in axis.split("+")]
        inputs.append(tensor)
    shapes = {"summary": [2, -1, 4], "present": [2, -1, -1, 4], "aged": [2, -1, -1, 4]}
    return Manifest(target, "fp32", inputs, [Tensor(name, "float32", shape) for name, shape in shapes.items()], {})


def write_bundle(folder, target="trt10", profiles=(PROMPT, STEP)):
    """Write the bundle, and return its report."""
    described, report = manifest(target, profiles), empty_report("decoder")
    golden = {}
    for number, sizes in enumerate(profiles):
        sample = feeds(2, sizes["new"].opt, sizes["past"].opt)
        prefix = f"profile{number}/" if number else ""
        golden |= {f"{prefix}in/{name}": array for name, array in sample.items()}
        golden |= {f"{prefix}out/{name}": array for name, array in answers(**sample).items()}
    with contextlib.closing(Bundle(folder, [])) as bundle:
        bundle.open([])
        onnx.save(onnx.parser.parse_model(_MODEL), bundle.path("model.onnx"))
        np.savez(bundle.path("golden.npz"), **golden)
        bundle.write_manifest(described)
        add_script(bundle, described, report.stage("export"))
        bundle.write_report(report, bundle.new_files())
        bundle.commit()
    return report


def _shapes(axes, sizes):
    def size_of(axis):
        if isinstance(axis, int):
            return Range.of(axis)
        return Range(*map(sum, zip(*(sizes[name] for name in axis.split("+")))))

    return corner_shapes(list(map(size_of, axes)))
