"""Give the frozen model the inputs and outputs that the user asked for: frames, names, layouts and types."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import numpy as np

from trtprep.freeze.frozen import Frozen
from trtprep.freeze.interface import adapt_interface
from trtprep.freeze.preprocessing import add_preprocessing
from trtprep.graph.order import tidy
from trtprep.options.frames import ImageInput
from trtprep.options.named_sizes import Axis
from trtprep.options.table import Options
from trtprep.report.model import Stage
from trtprep.tfbridge.builder import Builder


def give_interface(frozen: Frozen, images: Mapping[str, ImageInput], options: Options, stage: Stage) -> None:
    """The named sizes and the images go by their inputs' names and axes, and so must follow --rename and --nchw."""
    model, edges = frozen.model, frozen.selection.edges
    _round_quantised_cuts(frozen)
    before = model.inputs
    source_shapes = {name: before[name].shape for name in images}
    planned = {name: add_preprocessing(model, name, image, stage) for name, image in images.items()}
    adapt_interface(model, frozen.selection, _with_layouts_of(planned, options), stage)

    places = {}
    for axis in model.sizes.axes:
        name = before[axis.input].node.name
        order = edges[name].order
        places[axis] = Axis(name, order.index(axis.position) if order else axis.position)
    model.sizes = model.sizes.moved(places)
    for old_name, image in planned.items():
        name = before[old_name].node.name
        edge = edges[name]
        edges[name] = edge._replace(dtype=image.steps.dtype, shape=source_shapes[old_name], steps=image.steps_in_engine)
        is_channels_first = edge.order is not None or (image.steps.is_channels_first and not image.steps_in_engine)
        model.images[name] = dataclasses.replace(image, is_channels_first=is_channels_first)


def _round_quantised_cuts(frozen: Frozen) -> None:
    """An input at a quantised tensor takes real numbers. Round them to its steps, as the source would hold them."""
    runtime, model = frozen.source.runtime, frozen.model
    for name, ref in frozen.selection.inputs.items():
        rounding = runtime.rounding(ref) if runtime else None
        if not (rounding and rounding.ref == ref and (limits := np.iinfo(rounding.dtype)).bits <= 16):
            continue
        param = model.inputs[name]
        uses = list(param.uses)
        least, most = ((each - rounding.zero_point) * rounding.step for each in (limits.min, limits.max))
        attrs = {"min": least, "max": most, "num_bits": limits.bits, "narrow_range": False}
        rounded = Builder(model.graph, f"{name}/rounded").node("FakeQuantWithMinMaxArgs", [param], attrs).output
        for node, position in uses:
            node.set_input(position, rounded)
        tidy(model.graph)


def _with_layouts_of(images: Mapping[str, ImageInput], options: Options) -> Options:
    """Say by --nchw and --input-dtype what a frame's shape or nvinfer, which gives only float32, asks of an input."""
    nchw, dtypes = list(options.nchw), dict(options.input_dtypes)
    for name, image in images.items():
        asks_for_planes = (
            image.steps.is_channels_first if image.is_for_nvinfer else image.frame and image.frame.is_channels_first
        )
        if asks_for_planes and image.steps_in_engine:
            nchw.append(name)
        if image.is_for_nvinfer:
            dtypes[name] = "float32"
    return dataclasses.replace(options, nchw=tuple(nchw), input_dtypes=dtypes)
