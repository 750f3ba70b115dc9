"""Decode the weights in a TFLite file: packed, sparse or quantised."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from trtprep.options.shapes import format_shape
from trtprep.sources.tflite.flatbuffer import (
    TYPE_NAMES,
    Damaged,
    Model,
    Tensor,
    dtype_of,
    ints,
    schema,
    stored_bytes,
    text,
)


class Quantisation(NamedTuple):
    """A real number is  (integer - zero_point) * scale.  The arrays broadcast against the tensor."""

    scale: np.ndarray
    zero_point: np.ndarray
    dtype: str

    def real(self, integers: np.ndarray) -> np.ndarray:
        return np.asarray((integers.astype("int64") - self.zero_point).astype("float32") * self.scale)

    def integers(self, real: np.ndarray) -> np.ndarray:
        limits = np.iinfo(self.dtype)
        return np.asarray(np.clip(np.round(real / self.scale) + self.zero_point, limits.min, limits.max), self.dtype)


def quantisation_of(tensor: Tensor) -> Quantisation | None:
    """Return how a tensor of integers stands for real numbers, if it does."""
    stated, dtype = tensor.quantization, dtype_of(tensor)
    if stated is None or stated.scale is None or not len(stated.scale) or "int" not in dtype:
        return None
    scale = np.asarray(stated.scale, "float32")
    zero_point = np.array(ints(stated.zeroPoint) or [0])
    if scale.size == 1:
        return Quantisation(scale.reshape(()), zero_point[:1].reshape(()), dtype) if scale[0] else None
    shape = ints(tensor.shape)
    axis = stated.quantizedDimension if len(shape) > 1 else 0  # some files give a bias its kernel's axis
    if not 0 <= axis < len(shape) or shape[axis] != scale.size or zero_point.size not in (1, scale.size):
        raise Damaged(f"the {scale.size} scales of '{text(tensor.name)}' don't fit its shape")
    along_axis = [-1] + [1] * (len(shape) - axis - 1)
    return Quantisation(scale.reshape(along_axis), zero_point.reshape(along_axis), dtype)


def constant_of(model: Model, tensor: Tensor) -> np.ndarray | None:
    """Return the numbers that a tensor stands for, dense and dequantised, or None if the file does not store them."""
    raw, shape = stored_bytes(model, tensor), ints(tensor.shape)
    if raw is None:
        return None
    if dtype_of(tensor) == "string":
        values = _strings(raw)
    elif TYPE_NAMES[tensor.type] == "INT4":
        values = _nibbles(raw)[: math.prod(shape)]
    else:
        dtype = np.dtype(tf.as_dtype(dtype_of(tensor)).as_numpy_dtype)
        values = np.frombuffer(raw, dtype, len(raw) // dtype.itemsize)
    quantisation = quantisation_of(tensor)
    if tensor.sparsity is not None:
        values = _dense(values, tensor, 0 if quantisation is None else quantisation.zero_point.flat[0])
    if values.size != math.prod(shape):
        raise Damaged(f"'{text(tensor.name)}' is {format_shape(shape)}, and has {values.size:,} values")
    return values.reshape(shape) if quantisation is None else quantisation.real(values.reshape(shape))


def _nibbles(raw: np.ndarray) -> np.ndarray:
    """Each byte holds two signed numbers, the first in its low half."""
    signed = raw.view("int8")
    return np.stack([signed << 4 >> 4, signed >> 4], 1).ravel()


def _strings(raw: np.ndarray) -> np.ndarray:
    """The strings come after their count and their offsets."""
    (count,) = np.frombuffer(raw, "int32", 1)
    offsets = np.frombuffer(raw, "int32", count + 1, 4)
    return np.array([raw[start:end].tobytes() for start, end in itertools.pairwise(offsets)], object)


def _dense(values: np.ndarray, tensor: Tensor, zero: int) -> np.ndarray:
    """Put each stored value in its place.

    The axes, and those of any blocks, are walked in a stated order. Each level is dense, or lists its entries for
    each entry of the level above, as the rows of a CSR matrix do.
    """
    sparsity, shape = tensor.sparsity, ints(tensor.shape)
    order, blocked_axes = ints(sparsity.traversalOrder), ints(sparsity.blockMap)
    places: dict[int, np.ndarray] = {}  # of each entry so far, by axis; a block's axes come after the tensor's
    count = 1
    for axis, level in zip(order, sparsity.dimMetadata, strict=True):
        if level.format == schema.DimensionType.DENSE:
            if count * level.denseSize > math.prod(shape):
                raise Damaged(f"the sparse tensor '{text(tensor.name)}' has more entries than its shape")
            parents, own = np.divmod(np.arange(count * level.denseSize), level.denseSize)
        else:
            own = np.asarray(level.arrayIndices.values, "int64")
            parents = np.searchsorted(np.asarray(level.arraySegments.values), np.arange(len(own)), "right") - 1
        places = {earlier: each[parents] for earlier, each in places.items()} | {axis: own}
        count = len(own)
    for block_axis, axis in enumerate(blocked_axes, start=len(shape)):
        block_size = sparsity.dimMetadata[order.index(block_axis)].denseSize
        places[axis] = places[axis] * block_size + places[block_axis]
    dense = np.full(shape, zero, values.dtype)
    dense[tuple(places[axis] for axis in range(len(shape)))] = values
    return dense
