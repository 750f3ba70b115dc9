"""Ops that TensorFlow lacks, of tf.contrib, Addons and TFLite, as calls of functions that we add to the file."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from trtprep.errors import InputError, first_line
from trtprep.sources import detection_post_process
from trtprep.tfbridge.ops import op_def
from trtprep.tfbridge.private import FunctionDef, GraphDef, NodeDef

_RESAMPLERS = ("Resampler", "Addons>Resampler")
_PREFIX = "trtprep_stand_in_for_"


def define_contrib_ops(graph_def: GraphDef) -> None:
    """Turn each such node into a call, unless --op-library has loaded its real kernel."""
    in_functions = [node for function in graph_def.library.function for node in function.node_def]
    functions: dict[str, FunctionDef] = {}
    for node in (*graph_def.node, *in_functions):
        if node.op in _RESAMPLERS and op_def(node.op) is None:
            function = _resampler_for(tf.as_dtype(node.attr["T"].type or tf.float32))
        elif node.op == detection_post_process.NAME:  # TFLite's converter may have defined it, but with no kernel
            function = _post_process_for(node, len(functions))
        else:
            continue
        signature = functions.setdefault(function.signature.name, function).signature
        node.op = "PartitionedCall"
        node.ClearField("attr")
        node.attr["f"].func.name = signature.name
        node.attr["Tin"].list.type.extend(each.type for each in signature.input_arg)
        node.attr["Tout"].list.type.extend(each.type for each in signature.output_arg)
    graph_def.library.function.extend(functions.values())


def op_behind(function_name: str | None) -> str | None:
    """Return the op that a function of ours stands for. Running the source does not check such a function."""
    is_ours = function_name is not None and function_name.startswith(_PREFIX)
    return function_name.removeprefix(_PREFIX).rpartition("_")[0] if function_name and is_ours else None


def _stand_in(op: str, variant: object, body: Callable[..., object], specs: Sequence[tf.TensorSpec]) -> FunctionDef:
    function = FunctionDef()
    function.CopyFrom(tf.function(body, autograph=False).get_concrete_function(*specs).function_def)
    function.signature.name = f"{_PREFIX}{op}_{variant}"
    return function


@functools.cache
def _resampler_for(dtype: tf.DType) -> FunctionDef:
    return _stand_in("Resampler", dtype.name, _resample, [tf.TensorSpec([None] * 4, dtype), tf.TensorSpec(None, dtype)])


def _post_process_for(node: NodeDef, number: int) -> FunctionDef:
    options = {name: getattr(attr, attr.WhichOneof("value") or "i") for name, attr in node.attr.items()}
    specs = [tf.TensorSpec([None] * rank) for rank in (3, 3, 2)]  # the boxes, their scores and the anchors
    try:
        settings = detection_post_process.Settings.of(options)
        return _stand_in(
            node.op, number, functools.partial(detection_post_process.post_process, settings=settings), specs
        )
    except (TypeError, ValueError) as error:
        cause = f"node '{node.name}' ({node.op}) lacks an option, or has a wrong one: {first_line(error)}."
        raise InputError(cause, "Export the model again.") from None


def _resample(images: tf.Tensor, points: tf.Tensor) -> tf.Tensor:
    """Interpolate each image bilinearly at its points, which are pairs of x and y. Pixels outside it are 0."""
    batch, height, width, channels = tf.unstack(tf.shape(images))
    x, y = tf.unstack(tf.reshape(points, [batch, -1, 2]), 2, axis=2)
    pixels = tf.reshape(images, [-1, channels])
    first_rows = tf.range(batch)[:, None] * height
    left, top = tf.floor(x), tf.floor(y)

    def weighted(row: tf.Tensor, column: tf.Tensor) -> tf.Tensor:
        is_inside = (row >= 0) & (row < tf.cast(height, y.dtype)) & (column >= 0) & (column < tf.cast(width, x.dtype))
        row_index, column_index = (tf.cast(tf.where(is_inside, each, 0), "int32") for each in (row, column))
        found = tf.gather(pixels, (first_rows + row_index) * width + column_index)
        weight = (1 - tf.abs(y - row)) * (1 - tf.abs(x - column))
        return tf.where(is_inside[..., None], found * weight[..., None], 0)

    total = weighted(top, left) + weighted(top + 1, left + 1) + weighted(top + 1, left) + weighted(top, left + 1)
    return tf.reshape(total, tf.concat([tf.shape(points)[:-1], [channels]], 0))
