import functools
import random

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
import tf_keras

from trtprep.export import onnx_file

from tests.support import assert_close, batch_of, conv, data_for, spec, tf1, weights


def classifier(layers, x):
    x = layers.ZeroPadding2D(1)(layers.Rescaling(0.5, -1)(x))
    x = layers.ReLU(6)(layers.BatchNormalization()(layers.Conv2D(8, 3, strides=2)(x)))
    gate = layers.Dense(8, "sigmoid")(layers.GlobalAveragePooling2D()(x))
    x = layers.Multiply()([x, layers.Reshape((1, 1, 8))(gate)])
    x = layers.Add()([x, layers.SeparableConv2D(8, 3, padding="same", dilation_rate=2)(x)])
    x = layers.Concatenate()([layers.MaxPool2D()(x), layers.AveragePooling2D(2)(layers.PReLU(shared_axes=[1, 2])(x))])
    x = layers.Cropping2D(((1, 0), (0, 1)))(layers.LeakyReLU()(layers.Conv2D(5, 3, padding="same", dilation_rate=3)(x)))
    return layers.Dense(3, "softmax")(layers.Flatten()(x))


def unet(layers, x):
    skip = layers.Conv2D(4, 3, padding="same")(x)
    x = layers.Conv2DTranspose(4, 3, strides=2, padding="same")(layers.MaxPool2D(8)(skip))
    x = layers.UpSampling2D(interpolation="bilinear")(layers.UpSampling2D()(x))
    return layers.Conv2D(2, 1, activation="softmax")(layers.Concatenate()([x, skip]))


def temporal(layers, x):
    x = layers.Conv1D(4, 3, padding="causal", dilation_rate=2, activation="relu")(x)
    return layers.Dense(2)(layers.GlobalMaxPooling1D()(layers.Conv1D(4, 3)(layers.MaxPooling1D()(x))))


def volume(layers, x):
    return layers.Dense(2)(layers.Flatten()(layers.MaxPooling3D()(layers.Conv3D(4, 2, activation="relu")(x))))


@pytest.mark.parametrize("library", [keras, tf_keras])
@pytest.mark.parametrize(
    ("network", "shape", "edges"),
    [(classifier, (16, 16, 3), 1), (unet, (16, 16, 3), 2), (temporal, (16, 3), 1), (volume, (5, 5, 5, 2), 1)],
)
def test_cnn_has_transposes_only_at_its_edges(bench, library, network, shape, edges):
    library.utils.set_random_seed(0)
    x = library.Input(shape, name="x")
    model = library.Model(x, network(library.layers, x))
    result = bench.convert(model, "build", model, {"x": batch_of(*shape)})
    assert result.counts["Transpose"] == edges
    onnx.checker.check_model(result.folder / "model.onnx", full_check=True)
    result.assert_matches()


def split_and_join(x, choices):
    axis = choices.randint(1, 3)
    halves = tf.split(tf.concat([x, -x], axis), 2, axis)
    return tf.concat(halves, choices.randint(1, 3))


# Random graphs are chains of these. Each takes a tensor and a random.Random.
STEPS = [
    lambda x, r: conv(x, r.randint(1, 4), r.choice([1, 3])),
    lambda x, r: x * weights(*x.shape[r.randint(1, 3) :]),
    lambda x, r: x + tf.reduce_max(x, r.sample(range(1, 4), r.randint(1, 2)), keepdims=True),
    lambda x, r: x + tf.reduce_mean(x, 0),
    lambda x, r: tf.expand_dims(tf.reduce_sum(x, r.randint(1, 3)), r.randint(1, 3)),
    lambda x, r: tf.transpose(x, [0, *r.sample(range(1, 4), 3)]),
    split_and_join,
    lambda x, r: tf.pad(x, [[0, 0]] + [[r.randint(0, 1), r.randint(0, 2)] for _ in range(3)]),
    lambda x, r: x[:, :: r.choice([1, 2, -1]), :3, -2:],
    lambda x, r: tf.tile(x, [1, *r.sample([1, 1, 2], 3)]),
    lambda x, r: tf.reshape(x, [-1, *r.sample(list(x.shape[1:]), 3)]),
    lambda x, r: tf.reshape(x, [-1, x.shape[1] * x.shape[2], 1, x.shape[3]]),
    lambda x, r: tf.reshape(tf.nn.softmax(tf.reshape(x, [-1, r.choice(list(x.shape[1:]))])), tf.shape(x)),
    lambda x, r: tf.reshape(tf.reshape(x, [-1, *x.shape[2:]]) * weights(x.shape[2], 1), tf.shape(x)),
    lambda x, r: tf.repeat(x, 2, r.randint(1, 3)),
    lambda x, r: tf.gather(x, [0, 0], axis=r.randint(1, 3)),
    lambda x, r: tf.nn.softmax(x, r.randint(1, 3)),
    lambda x, r: x / tf.cast(tf.shape(x)[0], tf.float32),
]


@pytest.mark.parametrize("seed", range(40))
def test_layout_pass_keeps_the_answers_of_random_graphs(bench, seed):
    def model(x):
        choices = random.Random(seed)
        x = conv(x)
        for _ in range(5):
            x = choices.choice(STEPS)(x, choices)
        size = int(np.prod(x.shape[1:]))
        return tf.reshape(x, [-1, size]) @ weights(size, 2) if seed % 2 else x

    bench.exported(model, options={"validate": False}, x=batch_of(4, 6, 3)).assert_matches(batch_sizes=(1, 3))


@pytest.mark.parametrize("op", ["ResizeBilinear", "ResizeNearestNeighbor", "ResizeBicubic"])
@pytest.mark.parametrize("corners", [{}, {"align_corners": True}, {"half_pixel_centers": True}])
def test_resizes_match_under_every_corner_convention(bench, op, corners):
    def model(x):
        sizes = [(14, 40), (21, 30), (13, 19), (3, 5), (1, 1), (61, 7)]
        return [tf.cast(getattr(tf.raw_ops, op)(images=x, size=size, **corners), tf.float32) for size in sizes]

    bench.built(model, x=batch_of(7, 10, 2, dtype="uint8")).assert_matches(tolerance=5e-7)


@pytest.mark.parametrize(
    "resize",
    [
        *(
            functools.partial(tf.image.resize, method=method, antialias=antialias)
            for method in ("bilinear", "bicubic", "lanczos3", "lanczos5", "gaussian", "mitchellcubic")
            for antialias in (False, True)
        ),
        *(
            functools.partial(tf1.image.resize, method=method, align_corners=align)
            for method in ("bicubic", "area")
            for align in (False, True)
        ),
    ],
)
def test_resizes_of_open_image_sizes(bench, resize):
    options = {"input": "x=-1x3..12..31x4..12..29x2"}
    result = bench.built(lambda x: [resize(x, [7, 17]), resize(x, [1, 5])], options=options, x=batch_of(None, None, 2))
    result.assert_matches()


@pytest.mark.parametrize(("padding", "size"), [("SAME", 10), ("SAME", 9), ("VALID", 11), ("VALID", 12)])
def test_transposed_convolution(bench, padding, size):
    def model(x):
        return tf.nn.conv2d_transpose(x, weights(3, 3, 2, 3), [tf.shape(x)[0], size, size, 2], 2, padding)

    result = bench.built(model, x=batch_of(5, 5, 3))
    assert result.ops == ["Transpose", "ConvTranspose", "Transpose"]
    result.assert_matches()


def test_open_image_sizes_get_a_profile(bench):
    x = keras.Input((None, None, 3), name="x")
    y = keras.layers.Conv2DTranspose(2, 3, strides=2, padding="same")(keras.layers.Conv2D(4, 3, 2, "same")(x))
    model = keras.Model(x, keras.layers.UpSampling2D(interpolation="bilinear")(y))
    result = bench.convert(model, "build", model, {"x": batch_of(None, None, 3)}, input="x=1..4x8..12..32x9..20x3")
    assert result.report.inputs[0].profile == {"min": [1, 8, 9, 3], "opt": [1, 12, 9, 3], "max": [4, 32, 20, 3]}
    result.assert_matches()


def test_open_batch_that_absorbs_the_image_axes_is_not_taken_for_the_batch(bench):
    result = bench.built(lambda x: tf.reshape(conv(x), [-1, 4]) @ weights(4, 3), x=batch_of(4, 4, 3))
    result.assert_matches()


def test_select_does_not_leak_nan(bench):
    bench.built(lambda x: tf.where(x > 0, tf.math.log(x), x), x=batch_of(9)).assert_matches()


def test_integer_division_rounds_down(bench):
    result = bench.built(lambda a, b: (a // b, a % b), a=spec(6, dtype="int32"), b=spec(6, dtype="int32"))
    a = np.array([7, -7, 7, -7, 6, -6], "int32")
    b = np.array([2, 2, -2, -2, 3, 3], "int32")
    assert_close(result.run({"a": a, "b": b}), [a // b, a % b])


def test_costly_branch_on_data_becomes_an_if(bench, dialect):
    def model(x):
        features = conv(x, 64)
        return tf.cond(tf.reduce_mean(x) > 0.5, lambda: conv(features, 64, seed=1), lambda: features)

    result = bench.built(model, dialect, x=batch_of(4, 4, 3))
    assert "If" in result.ops
    result.assert_matches(batch_sizes=(1, 4))


def test_outputs_that_are_inputs_constants_or_twins(bench):
    result = bench.built(
        lambda x: (x, tf.sin(x), tf.sin(x), tf.constant([1.0, 2.0])), options={"output": "y0,y1,y2,y3"}, x=batch_of(2)
    )
    assert [output.name for output in result.onnx.graph.output] == ["y0", "y1", "y2", "y3"]
    result.assert_matches()


def test_weights_past_the_limit_go_beside_the_model(bench, monkeypatch):
    monkeypatch.setattr(onnx_file, "MOST_INLINE_BYTES", 10_000)
    result = bench.built(lambda x: tf.tanh(x @ weights(50, 60)) @ weights(60, 40), x=batch_of(50))
    assert (result.folder / "model.onnx.data").stat().st_size == 4 * (50 * 60 + 60 * 40)
    result.assert_matches()


def test_same_model_gives_the_same_file(bench):
    path = bench.frozen(lambda x: tf.nn.max_pool(conv(x, 64), 2, 2, "SAME")[..., ::2], x=batch_of(4, 4, 3))
    first, second = ((bench.convert(path).folder / "model.onnx").read_bytes() for _ in range(2))
    assert first == second


def test_channels_first_model_that_a_cpu_cannot_run_is_checked_by_expected_outputs(bench):
    def model(x):
        return tf.nn.bias_add(tf.nn.avg_pool(x, 2, 1, "SAME", "NCHW"), weights(3), "NCHW")

    feeds = data_for(batch_of(3, 4, 4), 2)
    expected = tf.transpose(tf.nn.avg_pool(feeds.transpose(0, 2, 3, 1), 2, 1, "SAME") + weights(3), [0, 3, 1, 2])
    np.savez(bench.folder / "data.npz", **{"x": feeds, "out/y0": expected})
    result = bench.exported(model, options={"data": bench.folder / "data.npz"}, x=batch_of(3, 4, 4))
    assert result.report.stage("export").status == "passed"
    assert_close(result.run({"x": feeds}), expected)


@pytest.mark.parametrize("seed", range(6))
def test_random_slices_match_tensorflow(bench, seed):
    def model(x):
        choices = random.Random(seed)
        one = tf.shape(x)[0] * 0 + 1  # known only at run time
        entries = [0, -1, one, -one, None, slice(None), slice(1, None), slice(None, -one), slice(None, None, -1)]
        entries += [slice(-2, 0, -1), slice(one, 100, 2)]
        indices = [choices.choices(entries, k=choices.randint(1, 3)) for _ in range(8)]
        for index in indices:
            if choices.randint(0, 1):
                index.insert(1, ...)
        return [x[(slice(None), *index)] * 2 for index in indices]

    options = {"validate": False, "output": [f"y{n}" for n in range(8)]}
    bench.exported(model, options=options, x=batch_of(3, 4, 5)).assert_matches()


@pytest.mark.parametrize(("shape", "is_folded"), [([-1, 1, 1, 4], True), ([-1, 1, 4, 1], False)])
def test_reshape_that_puts_back_reduced_axes_is_folded(bench, shape, is_folded):
    result = bench.exported(lambda x: tf.reshape(tf.reduce_mean(x, [1, -2]), shape), x=batch_of(3, 5, 4))
    assert ("Reshape" not in result.ops) == is_folded
    result.assert_matches()


def test_table_that_a_decoder_transposes_before_and_in_its_loop_is_stored_once(bench):
    table = weights(2**14, 256)

    def decode(state):
        embeddings = tf.constant(table)

        def step(state):
            scores = tf.matmul(state, tf.reshape(embeddings, [1, -1, 256]), transpose_b=True)
            return tf.gather(embeddings, tf.argmax(scores, -1))

        def is_large(count, state):
            return (count < 40) & (tf.reduce_max(state) > 0)

        return tf.while_loop(is_large, lambda count, state: (count + 1, step(state)), (0, step(state)))[1]

    result = bench.exported(decode, state=spec(1, 1, 256))
    assert "Loop" in result.ops
    large = [tuple(each.dims) for each in result.onnx.graph.initializer if np.prod(each.dims) == table.size]
    assert sorted(large) == [(1, 256, 2**14), (2**14, 256)]
    result.assert_matches(batch_sizes=(1,))


def test_huge_constants_of_one_shape_stay_apart_if_their_origins_differ(bench):
    table = weights(2048, 2048)

    def products(x):
        stored = tf.constant(table)
        flipped = [tf.reverse(stored, [0]), tf.reverse(stored, [1]), tf.transpose(stored), stored * 2, stored * 3]
        return [x @ each for each in flipped]

    bench.exported(products, x=spec(1, 2048)).assert_matches(batch_sizes=(1,))
