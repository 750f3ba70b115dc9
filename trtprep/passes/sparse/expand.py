"""Lower the ops that work on a sparse tensor's indices, values and shape."""

from __future__ import annotations

import tensorflow as tf

from trtprep.graph.ir import Node
from trtprep.passes.lowerings.tracing import Tensor, lowering


@lowering("sparse and ragged ops written out", ("SparseReshape",))
def expand_sparse_ops(node: Node, indices: Tensor, shape: Tensor, new_shape: Tensor) -> list[Tensor]:
    """SparseReshape  becomes  arithmetic on the indices."""
    stated = tf.reduce_prod(tf.abs(new_shape))
    new_shape = tf.where(new_shape < 0, tf.reduce_prod(shape) // tf.maximum(stated, 1), new_shape)
    flat = tf.reduce_sum(indices * tf.math.cumprod(shape, exclusive=True, reverse=True), 1, keepdims=True)
    return [flat // tf.math.cumprod(new_shape, exclusive=True, reverse=True) % new_shape, new_shape]
