"""Describe a model's inputs and outputs as the report and the manifest hold them."""

from __future__ import annotations

from trtprep.graph.model import Model
from trtprep.options.frames import ImageInput
from trtprep.options.profile import CornerShapes, corner_shapes
from trtprep.report.model import Frame, Tensor, Tie


def edges_of(model: Model) -> tuple[list[Tensor], list[Tensor]]:
    inputs = [Tensor.of(name, value.dtype, value.shape) for name, value in model.inputs.items()]
    profiles, tied = model.profiles(), model.sizes.tied
    for tensor in inputs:
        ranges = model.ranges.get(tensor.name, ())
        tensor.stored = tensor.name in model.constants
        tensor.next = model.states.get(tensor.name)
        tensor.frame = _frame_of(model.images[tensor.name]) if tensor.name in model.images else None
        if -1 in (tensor.shape or ()) and all(ranges):
            tensor.profile = _corners(model, tensor.name)
            tensor.profiles = [_corners(each, tensor.name) for each in profiles if len(profiles) > 1]
            tensor.ties = [
                Tie(axis=axis.position, size=size, offset=0 if turn else total.offset)
                for axis, total in tied.items()
                if axis.input == tensor.name
                for turn, size in enumerate(total.names)
            ]
    outputs = [Tensor.of(name, value.dtype, value.shape) for name, value in model.outputs.items()]
    return inputs, outputs


def _corners(model: Model, name: str) -> CornerShapes:
    return corner_shapes([size for size in model.ranges[name] if size])


def _frame_of(image: ImageInput) -> Frame:
    steps = image.steps
    by_nvinfer = {"channels": image.is_for_nvinfer, "fit": image.nvinfer_fits, "normalise": image.nvinfer_normalises}
    return Frame(
        fit=steps.fit,
        model_size=list(steps.size) if steps.size else None,
        model_box=list(image.model_box) if image.model_box else None,
        channels_first=image.is_channels_first,
        bgr=steps.is_frame_bgr,
        model_bgr=steps.is_bgr,
        mean=list(steps.mean),
        std=list(steps.std),
        by_nvinfer=[step for step, is_left in by_nvinfer.items() if is_left],
    )
