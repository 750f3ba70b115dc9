import numpy as np
import tensorflow as tf

from tests.sweep.rows import (
    BOTH,
    INDICES,
    LARGE,
    MOVED,
    Each,
    H,
    Input,
    N,
    Open,
    W,
    among,
    between,
    exactly,
    ints,
    row,
    weights,
    x,
)

X, OPEN = x(N, 5, 6), x(N, H, W)
SOME = Each("float32", "int32")
PADS = [[0, 0], [2, 1], [0, 3]]
PERMUTATION = Input((7,), lambda random, shape: random.permutation(7), "int32")
PLACES = Each(np.array([[0, 1], [3, 2], [0, 1]], "int32"), ints(0, 3, 9, 2), ints(0, 3, 2, 4, 1, dtype="int64"))
POINTS = Open(12_000, 30)


def of_list(op, *tensors, **attrs):
    return op(list(tensors), **attrs)


def updates_for(places, shape, dtype):
    """Return distinct updates of the right shape."""
    sizes = [*places.shape[:-1], *shape[places.shape[-1] :]]
    return tf.cast(np.arange(np.prod(sizes)).reshape(sizes) - 4, dtype)


def scatter_into(op, tensor, places):
    return op(tensor, places, updates_for(places, tensor.shape, tensor.dtype))


def scatter(op, scale, places):
    return op(places, updates_for(places, [4, 3, 2], scale.dtype) * scale, tf.cast([4, 3, 2], places.dtype))


def experts(_, rows, choice):
    parts = tf.dynamic_partition(rows, choice, 3)
    places = tf.dynamic_partition(tf.range(tf.shape(rows)[0]), choice, 3)
    dense = tf.nn.softmax(tf.nn.bias_add(parts[0] @ weights(4, 4), weights(4)))
    return tf.dynamic_stitch(places, [dense, tf.math.log(parts[1]) * parts[1], parts[2]])


def lookup(_, keys, size, values):
    known = np.random.default_rng(0).permutation(3 * size)[:size] - 5
    with tf.init_scope():
        table = tf.lookup.StaticHashTable(
            tf.lookup.KeyValueTensorInitializer(tf.cast(known, keys.dtype), tf.cast(np.arange(size), values)), -1
        )
    tf.compat.v1.get_default_graph().made["table"] = table
    return table.lookup(keys), table.size() + tf.size(keys, tf.int64)


def on_sparse(op, dense, *others, **options):
    sparse = tf.sparse.from_dense(dense)
    return op(sparse.indices, sparse.values, sparse.dense_shape, *others, **options)


def with_new_values(op, dense, other):
    return tf.sparse.to_dense(tf.sparse.from_dense(dense).with_values(on_sparse(op, dense, other)))


def through_sparse(op, dense, *others):
    return tf.sparse.to_dense(op(tf.sparse.from_dense(dense), *others))


def on_ragged(op, ids, **options):
    return op(tf.RaggedTensor.from_tensor(ids, padding=0), **options)


def look_up(op, ids):
    return op(tf.reshape(tf.range(12.0), [3, 4]), tf.sparse.from_dense(ids))


def look_up_ragged(op, ids):
    return op(tf.reshape(tf.range(12.0), [3, 4]), tf.RaggedTensor.from_tensor(ids, padding=0))


ROWS = [
    *row("Shape Size", OPEN, out_type=Each("int32", "int64"), dtypes=Each("float32", "uint8")),
    *row("ShapeN", OPEN, X, via=of_list),
    *row("Rank", OPEN, via=lambda op, value: value + tf.cast(op(value), tf.float32)),
    *row("BroadcastArgs", OPEN, x(W), via=lambda op, a, b: op(tf.shape(a), tf.shape(b))),
    *row("Reshape", X, Each([-1], [-1, 3, 10]), dtypes=MOVED),
    *row("Reshape", OPEN, via=lambda op, value: op(value, [tf.shape(value)[2], -1])),
    *row("Reshape", x(2, 2, 2, 2, 2, 2, 2, 2, 2), [-1], refused=True),
    *row("ExpandDims", Each(X, OPEN, x()), Each(0, -1), dtypes=Each("float32", "bool")),
    *row("Squeeze", x(2, 1, 3, 1), axis=Each([], [1], [-1, 1]), dtypes=Each("float32", "uint8")),
    *row("Transpose", Each(X, OPEN), [2, 0, 1], dtypes=MOVED),
    *row("ConcatV2 Pack", X, X, via=of_list, axis=Each(0, -1), dtypes=MOVED),
    *row("ConcatV2", X, via=lambda op, value: op([value, value[:, :0]], 1)),
    *row("Concat", X, X, via=lambda op, *tensors: op(1, list(tensors))),
    *row("Unpack", X, num=5, axis=Each(1, -2), dtypes=MOVED),
    *row("Split", Each(2, -1), Each(X, x(N, 2, Open(6, 9))), num_split=Each(1, 3), dtypes=Each("float32", "bool")),
    *row("SplitV", Each(X, x(N, 2, W)), Each([1, -1, 2], [0, -1, 4]), -1, num_split=3, dtypes=SOME),
    *row("SplitV", OPEN, via=lambda _, value: tf.split(value, tf.stack([tf.shape(value)[0] // 2, -1]))),
    *row("Slice", Each(X, OPEN), [0, 1, 2], Each([-1, 2, -1], [1, 0, 3]), dtypes=MOVED),
    *row("Slice", OPEN, via=lambda op, value: op(value, tf.shape(value) // 2, [-1, 2, -1])),
    *row(
        "StridedSlice", Each(X, OPEN), via=lambda _, v: [v[:, ::-2, 1:-1], v[..., None, -1], v[0, 3:1:-1]], dtypes=MOVED
    ),
    *row("StridedSlice", X, ints(0, 5), via=lambda _, value, index: value[:, index] * 2),
    *row("TensorStridedSliceUpdate", Each(X, OPEN), [0, 1], [1, 5], [1, 2], x(1, 2, 1), begin_mask=1, dtypes=SOME),
    *row("Tile", Each(X, OPEN), [2, 1, 3], dtypes=MOVED),
    *row("BroadcastTo", x(5, 1), X, via=lambda op, value, like: op(value, tf.shape(like)), dtypes=MOVED),
    *row("Fill", X, x(), via=lambda op, like, value: op(tf.shape(like), value), dtypes=MOVED),
    *row("OnesLike ZerosLike", OPEN, dtypes=Each("bool", "uint8")),
    *row("OnesLike ZerosLike", among([np.nan, np.inf], N, 2)),
    *row(
        "Range",
        OPEN,
        to=Each("int32", "int64", "float32"),
        step=Each(1, 3, -2),
        via=lambda op, like, to, step: op(*(tf.cast(n, to) for n in (1, tf.shape(like)[1] * np.sign(step), step))),
    ),
    *row("LinSpace tf.linspace", x(), x(), Each(1, 5)),
    *row("tf.meshgrid", x(H), x(W), indexing=Each("xy", "ij")),
    *row("tf.repeat", x(2, 5, 6), Each(2, [1, 0, 2, 3, 1]), axis=1),
    *row("tf.repeat", OPEN, 2, axis=Each(0, 1)),
    *row("tf.repeat", X, [1, 0, 2, 3, 1], axis=1),
    *row("tf.sequence_mask", ints(0, 8, N), 6),
    *row("ReverseV2", Each(X, OPEN), Each([1], [0, -1], np.zeros(0, "int32")), dtypes=Each("float32", "bool")),
    *row("Reverse", X, [False, True, True]),
    *row("ReverseSequence", X, ints(0, 6, N), seq_dim=Each(1, 2), dtypes=SOME),
    *row("ReverseSequence", x(5, 2, N), ints(0, 6, N, dtype="int64"), seq_dim=0, batch_dim=2),
    *row("Roll", Each(X, OPEN), Each(0, 2, -13, ints(-9, 9)), Each(0, -1)),
    *row("Roll", X, [1, -2, 3], [1, 2, 1], dtypes=MOVED),
    *row("Pad", Each(X, OPEN), Each(PADS, [[1, 1], [0, 0], [0, 0]]), dtypes=MOVED),
    *row("PadV2", X, PADS, x(), dtypes=MOVED),
    *row("PadV2", X, PADS, -np.inf),
    *row("MirrorPad", Each(X, OPEN), PADS, mode=Each("REFLECT", "SYMMETRIC"), dtypes=Each("float32", "int32", "uint8")),
    *row("MirrorPad", x(4), [[3, 3]], mode=Each("REFLECT", "SYMMETRIC")),
    *row("MirrorPad", x(3, 3, 3, 3, 3), [[1, 2]] * 5, mode=Each("REFLECT", "SYMMETRIC")),
    *row(
        "tf.pad",
        OPEN,
        mode=Each("CONSTANT", "REFLECT", "SYMMETRIC"),
        via=lambda op, value, mode: op(value, [[0, 0], [1, -tf.shape(value)[1] % 4], [0, 2]], mode),
    ),
    *row("Tile", LARGE, [1, 2], dtypes=INDICES),
    *row("BroadcastTo", LARGE, via=lambda op, value: op(value[:1], [2, 8]), dtypes=INDICES),
    *row("ConcatV2 Pack", LARGE, LARGE, via=of_list, axis=1, dtypes=INDICES),
    *row("PadV2", LARGE, [[0, 0], [1, 1]], 2**26 + 1, dtypes="int32"),
    *row("Gather", X, Each(0, [0, 0])),
    *row("GatherV2", X, Each(2, ints(0, 5), ints(0, 5, 2, 3, dtype="int64")), Each(1, -1), dtypes=MOVED),
    *row("GatherV2", Each(X, OPEN), Each(ints(0, 5, N), ints(0, 5, N, 2, 3)), Each(1, 2), batch_dims=1),
    *row("GatherV2", X, ints(0, 6, N, 5, 4), 2, batch_dims=Each(2, -1), dtypes=SOME),
    *row("GatherNd", x(4, 5, 6), Each(ints(0, 4, 3), ints(0, 4, N, 2), ints(0, 4, 2, 2, 1)), dtypes=MOVED),
    *row("tf.gather_nd", X, ints(0, 5, N, 4, 2), batch_dims=1),
    *row("tf.experimental.numpy.take_along_axis", X, ints(0, 5, N, 5, 2), 2),
    *row("nn.embedding_lookup", weights(9, 4), ints(0, 9, N, 5), max_norm=Each(None, 1.0)),
    *row("nn.embedding_lookup", ints(0, 9, N, 5), via=lambda op, ids: op([weights(5, 4), weights(4, 4)], ids)),
    *row("OneHot", Each(ints(-2, 6), ints(-2, 6, N, 5)), 4, x(), x(), axis=Each(-1, 0), dtypes=Each("float32", "bool")),
    *row("tf.one_hot", ints(0, 9, N, 3, dtype=None), 6, axis=1, dtypes=Each("uint8", "int64")),
    *row("InvertPermutation", PERMUTATION),
    *row("UnravelIndex", Each(ints(0, 60), ints(0, 60, N)), [3, 4, 5]),
    *row("UnravelIndex", OPEN, via=lambda op, v: op(tf.argmax(tf.reshape(v, [-1]), 0, "int32"), tf.shape(v))),
    *row("ScatterNd", x(), PLACES, via=scatter, dtypes=SOME),
    *row("ScatterNd", ints(0, 400, POINTS, 2), x(POINTS, 4), [400, 400, 4]),
    *row("ScatterNd", ints(0, 4, 9, 1), x(9), [5], dtypes="bool"),
    *row(
        "TensorScatterAdd TensorScatterSub TensorScatterMax TensorScatterMin",
        x(4, 3, 2),
        PLACES,
        via=scatter_into,
        dtypes=SOME,
    ),
    *row("TensorScatterMax TensorScatterMin", among([-np.inf, np.inf], 4, 3, 2), ints(0, 3, 2, 2), via=scatter_into),
    *row("ScatterNdNonAliasingAdd", x(4, 3, 2), PLACES, via=scatter_into),
    *row(
        "TensorScatterUpdate",
        x(4, 3, 2),
        Each(exactly([[3], [0]], "int32"), np.eye(2, dtype="int64")),
        via=scatter_into,
        dtypes=MOVED,
    ),
    *row("InplaceUpdate InplaceAdd InplaceSub", x(4, 3), [3, 1], x(2, 3), via=lambda op, v, *rest: op(v + 1, *rest)),
    *row("SparseToDense", exactly([[0, 1], [2, 0]], "int32"), [3, 4], Each(x(), x(2)), -1.0),
    *row("ConcatOffset", x(N, 3), x(N, W), via=lambda op, a, b: op(-1, [tf.shape(b), tf.shape(a), tf.shape(b)])),
    *row("StridedSliceGrad", [5, 6], [1, 0], [4, 6], Each([1, 2], [1, -2]), x(3, 3), begin_mask=2, end_mask=2),
    *row("StridedSliceGrad", [5, 6], ints(0, 4, 2), [0, 0], [1, 1], x(5), begin_mask=1, end_mask=1, shrink_axis_mask=2),
    *row("SparseToDense", exactly([1, 3], "int32"), [5], x(2), 0.0),
    *row("SparseReduceSum SparseReduceMax", x(N, 5), Each([0], [-1]), keep_dims=BOTH, via=on_sparse),
    *row("SparseTensorDenseAdd", x(3, 5), x(3, 5), via=on_sparse),
    *row("SparseDenseCwiseMul SparseDenseCwiseAdd SparseDenseCwiseDiv", x(N, 5), between(1, 2, 5), via=with_new_values),
    *row("SparseBincount", ints(0, 4, N, 5), np.int32(4), np.zeros(0, "float32"), binary_output=BOTH, via=on_sparse),
    *row("sparse.reshape", x(N, 6), Each([-1, 3], [2, -1]), via=through_sparse),
    *row("sparse.slice", x(N, 6), [0, 1], [2, 4], via=through_sparse),
    *row("sparse.transpose", x(N, 6), via=through_sparse),
    *row("RaggedTensor.to_tensor", ints(0, 3, N, 5), shape=Each([None, 3], [2, 7]), via=on_ragged),
    *row("RaggedTensor.to_sparse", ints(0, 3, N, 5), via=lambda op, ids: tf.sparse.reduce_sum(on_ragged(op, ids), 1)),
    *row("math.bincount", ints(0, 3, N, 5), minlength=3, maxlength=3, axis=-1, via=on_ragged),
    *row("ragged.range", ints(0, 5, N), via=lambda op, ends: op(tf.minimum(ends, 4)).to_tensor(shape=[None, 4])),
    *row("nn.safe_embedding_lookup_sparse", ints(0, 3, N, 5, dtype="int64"), via=look_up_ragged),
    *row("nn.safe_embedding_lookup_sparse", ints(-1, 3, N, 5, dtype="int64"), via=look_up),
    *row("xla.dynamic_slice", x(6, 4), ints(-2, 8, 2), [3, 2]),
    *row("xla.dynamic_update_slice", x(6, 4), x(3, 2), ints(-2, 8, 2)),
    *row("DynamicPartition", x(5, N), [2, 0, 0, 2, 0], num_partitions=3, dtypes=SOME),
    *row("DynamicPartition", x(2, 2, 3), [[1, 0], [0, 1]], num_partitions=2),
    *row("DynamicPartition", x(N, 2), ints(0, 2, N), num_partitions=2, refused=True),
    *row(
        "DynamicStitch", x(2, N), x(2, 2, N), via=lambda op, a, b: op([[4, 1], [[0, 2], [3, 1]]], [a, b]), dtypes=SOME
    ),
    *row("ParallelDynamicStitch", x(2, N), x(N), via=lambda op, a, b: op([[2, 0], 1], [a, b])),
    *row("DynamicStitch", x(Open(9, 2), 4), ints(0, 3, Open(9, 2)), via=experts),
    *row("DynamicStitch", PERMUTATION, x(7), via=lambda op, places, data: op([places], [data]), refused=True),
    *row("tf.boolean_mask", X, [True, False, True, True, False], axis=1),
    *row("tf.boolean_mask", x(N), x(N, dtype="bool"), refused=True),
    *row("Where", X, refused=True),
    *row(
        "SpaceToDepth DepthToSpace",
        Each(x(N, 4, 6, 8), x(N, Open(2, 4), Open(6, 2), 4)),
        block_size=2,
        dtypes=Each("float32", "int32", "uint8"),
    ),
    *row("SpaceToBatchND", x(N, 5, 6, 2), [2, 3], [[1, 0], [2, 1]], dtypes=SOME),
    *row("SpaceToBatchND", Each(x(N, Open(5, 7)), x(N, 5, 2, 3)), [2], [[0, 1]]),
    *row("SpaceToBatchND", x(N, 2, 4, 2, 3), [2, 2, 1], [[0, 0]] * 3),
    *row("BatchToSpaceND", x(Open(12, 6), H, 3, 2), [2, 3], [[1, 0], [2, 1]], dtypes=SOME),
    *row("BatchToSpaceND", x(4, 5), [2], [[0, 1]]),
    *row("SpaceToBatch BatchToSpace", x(4, 4, 2, 3), [[1, 1], [0, 2]], block_size=2),
    *row(
        "LookupTableFindV2",
        ints(-9, 30, N, 9, dtype=None),
        size=Each(1, 9, 5000),
        values=Each("int64", "float32"),
        via=lookup,
        dtypes="int64",
    ),
    *row("LookupTableFindV2", ints(-9, 30), size=9, values="int32", via=lookup),
    *row(
        "FakeQuantWithMinMaxArgs",
        X,
        min=Each(-6.0, -1.0, 0.0, 0.5),
        max=3.0,
        num_bits=Each(2, 8, 16),
        narrow_range=BOTH,
    ),
    *row("FakeQuantWithMinMaxArgs", X, min=-3.0, max=-0.5),
    *row("FakeQuantWithMinMaxVars", X, Each(-1.0, exactly(-0.7), 0.0), 2.0, num_bits=Each(4, 8), narrow_range=BOTH),
    *row("FakeQuantWithMinMaxVars", X, 0.0, 0.0),
    *row("FakeQuantWithMinMaxVarsPerChannel", X, -np.abs(weights(6)), np.arange(6.0), narrow_range=BOTH),
    *row(
        "QuantizeAndDequantizeV2 QuantizeAndDequantizeV4",
        X,
        -1.0,
        2.0,
        signed_input=BOTH,
        range_given=BOTH,
        narrow_range=BOTH,
        round_mode=Each("HALF_TO_EVEN", "HALF_UP"),
    ),
    *row("QuantizeAndDequantizeV2", X, -np.arange(1, 7, dtype="f"), np.ones(6, "f"), axis=2),
    *row("QuantizeAndDequantizeV3", X, -1.0, 2.0, 5),
    *row(
        "Dequantize",
        x(N, 6),
        mode=Each("MIN_COMBINED", "MIN_FIRST", "SCALED"),
        stored=Each("quint8", "qint8"),
        via=lambda op, v, mode, stored: (
            v * op(tf.constant(np.array([0, 1, 50, 99, 126, 127]), stored), -1.0, 2.0, mode=mode)
        ),
    ),
    *row("QuantizeV2", X, via=lambda op, v: tf.quantization.dequantize(*op(v, -1.0, 1.0, T="quint8")), refused=True),
]
