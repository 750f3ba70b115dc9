"""Put the steps from a camera's frame to the model's input in front of the graph."""

from __future__ import annotations

import dataclasses

import numpy as np

from trtprep.errors import InputError
from trtprep.graph.ir import Graph, Mark, Value
from trtprep.graph.model import Model
from trtprep.graph.order import tidy
from trtprep.options.frames import FrameShape, ImageInput, Preprocessing
from trtprep.options.named_sizes import Axis
from trtprep.options.shapes import Dimensions, Range
from trtprep.report.model import Stage
from trtprep.sources.limits import check_size
from trtprep.tfbridge.builder import Builder
from trtprep.tfbridge.shapes import infer_graph, shape_at

_TO_CHANNELS_FIRST = (0, 3, 1, 2)
_GREY_FROM_RGB = np.array([0.2989, 0.5870, 0.1140], "float32")  # as tf.image.rgb_to_grayscale weighs them


def add_preprocessing(model: Model, name: str, image: ImageInput, stage: Stage) -> ImageInput:
    """Make an input take uint8 frames with the channels last. Return its plan with the mapping back to the frame."""
    if steps := image.steps_in_engine:
        param, ranges = model.inputs[name], _frame_ranges(name, image, model)
        check_size(name, shape_at(ranges, "max"))
        uses = list(param.uses)
        param.dtype, param.shape = "uint8", shape_at(ranges, "fixed")
        prepared = _prepared(param, steps, Builder(model.graph, f"{name}/preprocessing"))
        for node, position in uses:
            node.set_input(position, prepared)
        if steps.is_channels_first:
            places = {axis: _with_channels_last(axis) if axis.input == name else axis for axis in model.sizes.axes}
            model.sizes = model.sizes.moved(places)
        model.ranges[name] = ranges
        tidy(model.graph)
        infer_graph(model.graph)
        stage.record("preprocessing", "the steps from a frame to the model's input added", [name])
    return dataclasses.replace(image, model_box=_model_box(image.frame, image.steps))


def _with_channels_last(axis: Axis) -> Axis:
    return axis._replace(position=_TO_CHANNELS_FIRST[axis.position])


def _frame_ranges(name: str, image: ImageInput, model: Model) -> Dimensions:
    steps, frame = image.steps_in_engine, image.frame
    assert steps
    batch, *others = model.ranges[name]
    if frame and frame.batch and frame.batch != batch:
        raise InputError(
            f"--frame has a batch of {frame.batch}, and '{name}' one of {batch}.",
            "Write -1 for the frame's batch, or give the model the same one with --input NAME=SHAPE.",
        )
    if frame and not image.nvinfer_fits:
        sides: list[Range | None] = [frame.height, frame.width]
    else:
        sides = others[1:] if steps.is_channels_first else others[:2]
    return batch, *sides, Range.of(steps.frame_channels)


def _prepared(frames: Value, steps: Preprocessing, build: Builder) -> Value:
    """The fit comes first here: it treats all channels alike, and what follows it can go into a convolution."""
    x = build.cast(frames, "float32")
    if steps.size and frames.shape and frames.shape[1:3] != steps.size:
        x = _fitted(x, steps.fit, steps.size, build)
    x = _normalised(x, steps, build)
    if "int" in steps.dtype:
        limits = np.iinfo(steps.dtype)
        if x.op == "Cast" and limits.min <= 0 and limits.max >= 255:
            x = frames
        else:
            x = build.op("Maximum", build.op("Minimum", build.op("Round", x), float(limits.max)), float(limits.min))
            x = build.exact_cast(x, steps.dtype)
    x = build.cast(x, steps.dtype)
    return build.op("Transpose", x, _TO_CHANNELS_FIRST) if steps.is_channels_first else x


def _normalised(x: Value, steps: Preprocessing, build: Builder) -> Value:
    """Give the pixels the model's channels, less their means and divided by their deviations."""

    def foldable(op: str, *inputs: object) -> Value:
        result = build.op(op, *inputs)
        result.node.marks = frozenset({Mark.PREPROCESSING})
        return result

    mean = np.array(steps.mean, "float32")
    if steps.frame_channels == 1:
        sources = [0] * steps.channels
    else:
        sources = [2, 1, 0] if steps.is_frame_bgr != steps.is_bgr else [0, 1, 2]
    if steps.channels == 1 < steps.frame_channels:
        weights = np.zeros(steps.frame_channels, "float32")
        weights[sources] = _GREY_FROM_RGB
        x, sources = build.op("Sum", build.op("Mul", x, weights), 3, keep_dims=True), [0]
    picks_channels = sources != list(range((x.shape or ())[3] or 0))
    if picks_channels and len(set(sources)) == len(sources) and mean.any():
        # A padded convolution can't take in the means. With those first, it can still take in the order.
        in_frame_order = np.zeros(steps.frame_channels, "float32")
        in_frame_order[sources] = mean
        x, mean = foldable("Sub", x, in_frame_order), np.zeros_like(mean)
    if picks_channels:
        x = foldable("GatherV2", x, sources, 3)
    if mean.any():
        x = foldable("Sub", x, mean)
    return foldable("RealDiv", x, np.array(steps.std, "float32")) if set(steps.std) != {1} else x


def _fitted(x: Value, fit: str, size: tuple[int, int], build: Builder) -> Value:
    def resized(images: Value, sides: object) -> Value:
        return build.op("ResizeBilinear", images, sides, half_pixel_centers=True)

    if fit == "stretch":
        return resized(x, size)
    batch, _, _, channels = (size or -1 for size in x.shape or ())
    frame_sides = build.node("Unpack", [build.sizes(x, 1, 3)], {"num": 2}).outputs
    if fit == "crop":
        (top, height), (left, width) = _crop(frame_sides, size, build)
        part = build.op("Slice", x, build.op("Pack", 0, top, left, 0), build.op("Pack", batch, height, width, channels))
        return resized(part, size)
    spans = _letterbox(frame_sides, size, build)
    pads = [
        build.op("Pack", start, build.op("Sub", build.op("Sub", whole, start), length))
        for (start, length), whole in zip(spans, size)
    ]
    picture = resized(x, build.op("Pack", *(length for _, length in spans)))
    padded = build.op("Pad", picture, build.op("Pack", [0, 0], *pads, [0, 0]))
    return build.op("Reshape", padded, [batch, *size, channels])  # which shows that its size is fixed


def _crop(frame_sides: list[Value], size: tuple[int, int], build: Builder) -> list[tuple[Value, Value]]:
    """Return the start and length, along each side of the frame, of its largest centred part of the model's aspect."""
    spans = []
    for axis, other in ((0, 1), (1, 0)):
        in_proportion = build.op("FloorDiv", build.op("Mul", frame_sides[other], size[axis]), size[other])
        length = build.op("Maximum", build.op("Minimum", in_proportion, frame_sides[axis]), 1)
        spans.append((build.op("FloorDiv", build.op("Sub", frame_sides[axis], length), 2), length))
    return spans


def _letterbox(frame_sides: list[Value], size: tuple[int, int], build: Builder) -> list[tuple[Value, Value]]:
    """Return the picture's start and length along each side of the model's input.

    These round as tf.image.resize_with_pad does, in float32, which can leave even the longer side a pixel short.
    """
    sides = [build.cast(side, "float32") for side in frame_sides]
    ratio = build.op("Maximum", *(build.op("RealDiv", side, float(whole)) for side, whole in zip(sides, size)))
    spans = []
    for side, whole in zip(sides, size):
        length = build.op("RealDiv", side, ratio)
        start = build.op("Floor", build.op("RealDiv", build.op("Sub", float(whole), length), 2.0))
        spans.append(
            (build.op("Maximum", build.cast(start, "int32"), 0), build.cast(build.op("Floor", length), "int32"))
        )
    return spans


def _model_box(frame: FrameShape | None, steps: Preprocessing) -> tuple[float, ...] | None:
    """Return the top, left, height and width of the model's input in the frame. A letterbox reaches past its edges."""
    if not (frame and frame.height.fixed and frame.width.fixed and steps.size):
        return None
    sides = [frame.height.fixed, frame.width.fixed]
    if steps.fit == "stretch":
        return 0, 0, *sides
    build = Builder(Graph())  # whose shape inference computes the spans
    find_spans = _crop if steps.fit == "crop" else _letterbox
    found = find_spans([build.constant(side, "int32") for side in sides], steps.size, build)
    starts, lengths = (np.array([span[part].known for span in found]) for part in (0, 1))
    if not lengths.all():
        cause = f"--frame {frame} is so narrow that no pixel of it is left in the model's input."
        raise InputError(cause, "Check the frame's shape, or choose another --fit.")
    if steps.fit == "letterbox":
        scales = sides / lengths
        starts, lengths = -starts * scales, steps.size * scales
    return *starts.tolist(), *lengths.tolist()
