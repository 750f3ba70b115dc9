import numpy as np
import tensorflow as tf

from tests.sweep.rows import BOTH, FLOATS, PADDINGS, Each, H, N, Open, W, among, between, ints, row, weights, x

FIXED, OPEN = x(N, 7, 10, 4), x(N, H, W, 4)
IMAGES = Each(FIXED, OPEN)
VOLUMES = Each(x(N, 5, 6, 7, 2), x(N, H, 6, W, 2))
ONES, STRIDES = [1, 1, 1, 1], Each([1, 1, 1, 1], [1, 2, 3, 1])
EXPLICIT = {"padding": "EXPLICIT", "explicit_paddings": [0, 0, 1, 0, 2, 1, 0, 0]}
CHANNELS = [weights(4), weights(4) + 1, weights(4) - 1, np.abs(weights(4))]
NOT_FINITE = among([-np.inf, np.inf, np.nan, 1, 2, 3, 4, 5], N, 5, 6, 2)


def undo(op, like, kernel, strides, padding, dilations=None, depthwise=False):
    """Apply the transposed convolution that gives `like` its shape back."""
    forward = tf.nn.depthwise_conv2d if depthwise else tf.nn.convolution
    rates = {"dilations": dilations} if dilations else {}
    return op(forward(like, kernel, strides, padding, **rates), kernel, tf.shape(like), strides, padding, **rates)


def pool_gradient(op, images, **window):
    """Give a pool's gradient op what it needs of the forward pass, and an upstream gradient that varies."""
    if op.args[0] is tf.raw_ops.AvgPoolGrad:
        return op(tf.shape(images), tf.sin(tf.raw_ops.AvgPool(value=images, **window)), **window)
    pooled = tf.raw_ops.MaxPool(input=images, **window)
    return op(images, pooled, tf.cos(pooled), **window)


def first(count):
    """Return a `via` that keeps only the op's first outputs."""
    return lambda op, *arguments, **attrs: op(*arguments, **attrs)[:count]


def dense_labels(op, logits, lengths, **options):
    indices, labels, shape, scores = op(logits, lengths, **options)
    return tf.sparse.to_dense(tf.SparseTensor(indices, labels, [shape[0], 6]), -1), shape, scores


ROWS = [
    *row(
        "Conv2D",
        IMAGES,
        Each(weights(3, 2, 4, 5), weights(1, 1, 4, 2), weights(3, 3, 2, 6)),
        strides=STRIDES,
        padding=PADDINGS,
    ),
    *row("Conv2D", IMAGES, weights(3, 2, 4, 5), strides=STRIDES, dilations=[1, 2, 3, 1], padding=PADDINGS),
    *row("Conv2D", IMAGES, weights(3, 3, 4, 5), strides=STRIDES, **EXPLICIT),
    *row(
        "Conv2D DepthwiseConv2dNative",
        FIXED,
        x(2, 3, 4, 2),
        strides=ONES,
        padding="SAME",
        dtypes=Each("float32", "float64"),
    ),
    *row("Conv2D", FIXED, x(2, 3, 4, 2), strides=ONES, padding="SAME", dtypes="float16", atol=0.05),
    *row("Conv2D", FIXED, x(2, 3, 4, 2), strides=ONES, padding="SAME", dtypes="int32", refused=True),
    *row("Conv", IMAGES, weights(3, 2, 4, 5), strides=STRIDES, padding=PADDINGS),
    *row("Conv", x(N, 5, 6, 7, 2), weights(2, 3, 2, 2, 3), strides=[1] * 5, padding="SAME"),
    *row(
        "DepthwiseConv2dNative",
        IMAGES,
        Each(weights(3, 2, 4, 1), weights(3, 3, 4, 3)),
        strides=Each(ONES, [1, 2, 2, 1]),
        padding=PADDINGS,
    ),
    *row("DepthwiseConv2dNative", IMAGES, weights(3, 3, 4, 2), strides=ONES, **EXPLICIT),
    *row("Conv3D", VOLUMES, weights(2, 3, 2, 2, 3), strides=Each([1] * 5, [1, 2, 1, 3, 1]), padding=PADDINGS),
    *row("nn.conv1d", Each(x(N, 9, 4), x(N, W, 4)), weights(3, 4, 2), Each(1, 2), PADDINGS),
    *row("nn.conv2d", x(2, N, 5, 6, 4), weights(3, 3, 4, 2), 1, "SAME"),
    *row("nn.convolution", Each(x(N, 9, 4), x(N, W, 4)), weights(3, 4, 2), padding=PADDINGS, dilations=2),
    *row("nn.convolution", VOLUMES, weights(2, 2, 2, 2, 3), padding=PADDINGS, dilations=2),
    *row("nn.atrous_conv2d", IMAGES, weights(3, 3, 4, 2), 2, PADDINGS),
    *row("nn.depthwise_conv2d", IMAGES, weights(3, 3, 4, 2), ONES, PADDINGS, dilations=[2, 2]),
    *row("nn.separable_conv2d", IMAGES, weights(3, 3, 4, 2), weights(1, 1, 8, 3), [1, 2, 2, 1], PADDINGS),
    # The kernels of these two mix up the images of a larger batch.
    *row(
        "FusedPadConv2D",
        x(1, 7, 10, 4),
        [[0, 0], [1, 1], [2, 0], [0, 0]],
        weights(3, 3, 4, 2),
        mode="REFLECT",
        strides=STRIDES,
        padding=PADDINGS,
    ),
    *row(
        "FusedResizeAndPadConv2D",
        x(1, 7, 10, 4),
        [9, 12],
        [[0, 0], [1, 1], [2, 0], [0, 0]],
        weights(3, 3, 4, 2),
        resize_align_corners=BOTH,
        mode="SYMMETRIC",
        strides=ONES,
        padding="VALID",
    ),
    *row(
        "nn.conv2d_transpose",
        IMAGES,
        Each(weights(3, 4, 4, 2), weights(1, 2, 4, 2)),
        STRIDES,
        PADDINGS,
        via=undo,
        atol=1e-4,
    ),
    *row("nn.conv2d_transpose", IMAGES, weights(3, 2, 4, 2), ONES, PADDINGS, [1, 2, 2, 1], via=undo, atol=1e-4),
    *row(
        "nn.conv2d_transpose",
        x(N, 4, 5, 2),
        via=lambda op, v: op(v, weights(3, 3, 4, 2), [tf.shape(v)[0], 8, 9, 4], 2, [[0, 0], [1, 0], [1, 1], [0, 0]]),
    ),
    *row("nn.conv1d_transpose", Each(x(N, 9, 4), x(N, W, 4)), weights(3, 4, 2), 2, PADDINGS, via=undo, atol=1e-4),
    *row("nn.conv3d_transpose", VOLUMES, weights(2, 3, 2, 2, 3), [1, 2, 1, 2, 1], PADDINGS, via=undo, atol=1e-4),
    *row("nn.atrous_conv2d_transpose", x(2, 7, 8, 2), weights(3, 3, 4, 2), [2, 7, 8, 4], 2, "SAME"),
    *row(
        "DepthwiseConv2dNativeBackpropInput",
        IMAGES,
        weights(3, 3, 4, 2),
        [1, 2, 2, 1],
        PADDINGS,
        via=lambda op, *arguments: undo(
            lambda v, k, shape, s, p: op(shape, k, v, strides=s, padding=p), *arguments, depthwise=True
        ),
    ),
    *row("BiasAdd", Each(x(N, 4), FIXED), x(4), dtypes=Each("float32", "int32")),
    *row("BiasAdd", x(N, 4, 3, 2), weights(4), data_format="NCHW"),
    *row("BiasAddV1", FIXED, weights(4)),
    *row("MaxPool AvgPool", IMAGES, ksize=Each([1, 2, 2, 1], [1, 3, 4, 1], ONES), strides=STRIDES, padding=PADDINGS),
    *row(
        "MaxPool",
        FIXED,
        ksize=[1, 3, 3, 1],
        strides=[1, 2, 2, 1],
        padding="SAME",
        dtypes=Each("float16", "float64", "int32", "uint8", "int16"),
    ),
    *row("MaxPool", IMAGES, ksize=[1, 3, 3, 1], strides=STRIDES, **EXPLICIT),
    *row("MaxPool", FIXED, ksize=[1, 1, 1, 2], strides=[1, 1, 1, 2], padding="VALID"),
    *row("MaxPool AvgPool", x(1, 330, 340, 2), ksize=[1, 320, 320, 1], strides=[1, 10, 20, 1], padding="VALID"),
    *row(
        "MaxPoolGrad AvgPoolGrad",
        IMAGES,
        ksize=Each([1, 2, 2, 1], [1, 3, 4, 1]),
        strides=STRIDES,
        padding=PADDINGS,
        via=pool_gradient,
    ),
    *row("MaxPoolV2", IMAGES, [1, 2, 3, 1], [1, 2, 2, 1], padding=PADDINGS),
    *row(
        "MaxPool3D AvgPool3D", VOLUMES, ksize=[1, 2, 3, 2, 1], strides=Each([1] * 5, [1, 2, 1, 3, 1]), padding=PADDINGS
    ),
    *row(
        "MaxPoolWithArgmax",
        IMAGES,
        ksize=Each([1, 2, 2, 1], [1, 3, 4, 1]),
        strides=STRIDES,
        padding=PADDINGS,
        include_batch_in_index=BOTH,
    ),
    *row("nn.max_pool1d nn.avg_pool1d", x(N, W, 2), 3, 2, PADDINGS),
    *row("nn.pool", IMAGES, [2, 3], "MAX", padding="VALID", dilations=[2, 2]),
    *row(
        "FractionalMaxPool FractionalAvgPool",
        FIXED,
        pooling_ratio=[1, 1.4, 1.7, 1],
        deterministic=True,
        seed=1,
        refused=True,
    ),
    *row("Dilation2D", IMAGES, weights(3, 2, 4), strides=STRIDES, rates=Each(ONES, [1, 2, 2, 1]), padding=PADDINGS),
    *row("nn.erosion2d", FIXED, weights(3, 3, 4), ONES, "SAME", "NHWC", ONES),
    *row(
        "ExtractImagePatches",
        Each(FIXED, OPEN),
        ksizes=[1, 3, 2, 1],
        strides=STRIDES,
        rates=Each(ONES, [1, 2, 2, 1]),
        padding=PADDINGS,
    ),
    *row("ExtractImagePatches", NOT_FINITE, ksizes=[1, 2, 2, 1], strides=ONES, rates=ONES, padding="SAME"),
    *row(
        "ExtractImagePatches",
        x(N, 64, 96, 9),
        ksizes=[1, 32, 32, 1],
        strides=[1, 32, 32, 1],
        rates=ONES,
        padding="VALID",
        dtypes=Each("float32", "int32", "uint8"),
    ),
    *row("ExtractVolumePatches", VOLUMES, ksizes=[1, 2, 3, 2, 1], strides=[1, 2, 1, 3, 1], padding=PADDINGS),
    *row("LRN", x(N, 2, 3, 20), depth_radius=Each(0, 2, 8, 30), bias=2.0, alpha=0.3, beta=Each(0.5, 0.75)),
    *row("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3", IMAGES, *CHANNELS, is_training=False, via=first(1)),
    *row("FusedBatchNorm FusedBatchNormV3", IMAGES, *CHANNELS[:2], [], [], is_training=True, via=first(3)),
    *row("FusedBatchNormV3", FIXED, *CHANNELS, is_training=False, via=first(3)),
    *row("FusedBatchNormGrad FusedBatchNormGradV2", OPEN, OPEN, *CHANNELS[1:], is_training=False, via=first(3)),
    *row("FusedBatchNormGradV3", OPEN, OPEN, *CHANNELS[1:], weights(4), is_training=False, via=first(3)),
    *row(
        "FusedBatchNormV3",
        x(N, 4, 3, 2),
        *CHANNELS[:2],
        [],
        [],
        is_training=True,
        data_format="NCHW",
        via=first(1),
        dtypes=Each("float32", "float16"),
    ),
    *row("nn.moments", IMAGES, Each([0, 1, 2], [1]), keepdims=BOTH),
    *row("nn.batch_normalization", FIXED, *CHANNELS[2:], *CHANNELS[:2], 1e-3),
    *row("nn.weighted_moments", FIXED, [1], between(0, 1, N, 7, 1, 1)),
    *row("Softmax LogSoftmax", Each(x(5), x(N, W), FIXED), dtypes=FLOATS),
    *row("Softmax LogSoftmax", among([-1e9, 90.0, 0.0, -200.0], N, 9)),
    *row("nn.softmax nn.log_softmax", FIXED, axis=Each(0, 1)),
    *row("SoftmaxCrossEntropyWithLogits", x(N, 5), between(0, 1, N, 5)),
    *row("SparseSoftmaxCrossEntropyWithLogits", Each(x(N, 5), among([-200.0, 90.0], N, 5)), ints(0, 5, N)),
    *row("nn.sigmoid_cross_entropy_with_logits nn.log_poisson_loss", between(0, 1, N, 5), x(N, 5)),
    *row("nn.weighted_cross_entropy_with_logits", between(0, 1, N, 5), x(N, 5), 2.0),
    *row("nn.dropout", FIXED, 0.0),
    *row("CTCGreedyDecoder", x(6, N, 4), ints(0, 7, N), merge_repeated=BOTH, blank_index=Each(-1, 0), via=dense_labels),
    *row("CTCBeamSearchDecoder", x(6, 2, 4), [6, 4], beam_width=3, top_paths=1, refused=True),
    *row(
        "nn.conv2d",
        x(Open(2, 1), 5, 5, 2),
        via=lambda op, v: tf.gradients(tf.nn.relu(op(v, weights(3, 3, 2, 2), 1, "SAME")), v),
    ),
    *row("nn.batch_norm_with_global_normalization", FIXED, *CHANNELS[2:], *CHANNELS[:2], 1e-3, BOTH),
    *row("nn.sufficient_statistics", IMAGES, [1, 2], via=first(3)),
    *row("nn.normalize_moments", 5.0, x(4), between(3, 9, 4), None),
    *row("nn.conv_transpose", FIXED, weights(3, 3, 4, 2), 2, "SAME", via=undo, atol=1e-4),
    *row("nn.compute_average_loss", x(N, 3), global_batch_size=4),
    *row("nn.collapse_repeated", ints(0, 3, 2, 6), [6, 4], refused=True),
    *row(
        "nn.embedding_lookup_sparse",
        ints(1, 9, 3, 2),
        via=lambda op, ids: op(weights(9, 4), tf.sparse.from_dense(ids), None),
        refused=True,
    ),
]
