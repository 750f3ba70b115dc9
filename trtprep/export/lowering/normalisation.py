"""Fused batch norms that could not be folded, and biases on a leading channel axis."""

from __future__ import annotations

from trtprep.graph.ir import Node, Value
from trtprep.graph.kinds import BATCH_NORM
from trtprep.rewrite.driver import Editor, rewrite


@rewrite("fused batch norms written out", BATCH_NORM)
def expand_batch_norm(node: Node, editor: Editor) -> list[Value] | None:
    """FusedBatchNorm  becomes  (x - mean) * rsqrt(variance + epsilon) * scale + offset.

    In training mode, as in Keras 2's layer normalisation, the mean and variance are x's own.
    """
    data, rank = editor.cast(node.inputs[0], "float32"), node.output.rank
    if rank is None or any(value.uses for value in node.outputs[1:]):
        return None
    scale, offset, mean, variance = node.inputs[1:]
    if node.attrs["is_training"]:
        channel = 1 if _channels_first(node) else rank - 1
        axes = [axis for axis in range(rank) if axis != channel]
        centred = editor.op("Sub", data, editor.op("Mean", data, axes, keep_dims=True))
        variance = editor.op("Mean", editor.op("Mul", centred, centred), axes, keep_dims=True)
    else:
        centred, variance = editor.op("Sub", data, _by_channel(node, mean, editor)), _by_channel(node, variance, editor)
    factor = editor.op("Rsqrt", editor.op("AddV2", variance, node.attrs["epsilon"]))
    scaled = editor.op("Mul", centred, editor.op("Mul", factor, _by_channel(node, scale, editor)))
    return [editor.cast(editor.op("AddV2", scaled, _by_channel(node, offset, editor)), node.output.dtype)]


@rewrite("biases reshaped for channels-first data", ("BiasAdd",))
def reshape_leading_bias(node: Node, editor: Editor) -> Value | None:
    """BiasAdd(x, b) on NCHW data  becomes  x + b[:, None, None]."""
    if not _channels_first(node) or node.output.rank is None:
        return None
    return editor.op("AddV2", node.inputs[0], _by_channel(node, node.inputs[1], editor))


def _channels_first(node: Node) -> bool:
    return bool(node.attrs["data_format"].startswith("NC"))


def _by_channel(node: Node, vector: Value, editor: Editor) -> Value:
    return editor.op("Reshape", vector, [-1, *[1] * ((node.output.rank or 2) - 2)]) if _channels_first(node) else vector
