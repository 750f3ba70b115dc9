"""Tensors that a loop appends to, and the layers that read them at each step."""

import pytest
import tensorflow as tf
import tf_keras

import trtprep

from tests.passes.decoders.support import (
    WIDTH,
    assert_decodes_alike,
    attend,
    built,
    dense,
    embed,
    is_end,
    padded,
    pick,
    transformer,
    while_loop,
)
from tests.support import batch_of, spec, weights

STEPS = 10


def decoder_with(read, prompt=lambda x: tf.ones_like(x[:, :1], "int32"), limit=STEPS + 1):
    """Return a decoder that picks each token from `read(all tokens so far, x)`, and also returns the sum of those."""

    def decoder(x):
        def body(tokens, total):
            state = tf.ensure_shape(read(tokens, x), [None, WIDTH])
            return tf.concat([tokens, pick(state)[:, None]], 1), total + state

        def goes_on(tokens, _):
            return (tf.shape(tokens)[1] < limit) & ~tf.reduce_all(is_end(tokens[:, -1]))

        tokens, total = while_loop(goes_on, body, prompt(x), tf.zeros_like(x))
        return padded(tokens, limit), total

    return decoder


def ramp(tokens):
    return tf.cast(tf.range(tf.shape(tokens)[1]), "float32")[:, None]


def fixed_window(tokens, x, before):
    missing = STEPS - tf.shape(tokens)[1]
    window = tf.pad(tokens, [[0, 0], [missing, 0] if before else [0, missing]], constant_values=3)
    return dense(tf.reshape(embed(window), [-1, STEPS * WIDTH]), 5) + x


def with_repetition_penalty(tokens, x):
    """As transformers does it: one scatter for all the tokens of all rows."""
    rows = tf.tile(tf.range(tf.shape(tokens)[0])[:, None], [1, tf.shape(tokens)[1]])
    places = tf.stack([tf.reshape(rows, [-1]), tf.reshape(tokens, [-1])], 1)
    return tf.tensor_scatter_nd_update(x, places, tf.reshape(tf.gather(x, tokens, batch_dims=1) / -2, [-1]))


READERS = {
    "repetition penalty": with_repetition_penalty,
    "sum of a flat copy": lambda tokens, x: tf.reduce_sum(tf.reshape(embed(tokens), [-1, WIDTH]), 0) + x,
    "last token": lambda tokens, x: embed(tokens[:, -1]) + x,
    "last by its index": lambda tokens, x: embed(tf.gather(tokens, tf.shape(tokens)[1] - 1, axis=1)) + x,
    "mean": lambda tokens, x: tf.reduce_mean(embed(tokens) + 1, 1) + x,
    "extremes": lambda tokens, x: tf.reduce_max(embed(tokens) - 9, 1) + tf.reduce_min(ramp(tokens) + 9, 0) + x,
    "NaN in the padding": lambda tokens, x: tf.reduce_sum(tf.sqrt(ramp(tokens)[-1] - ramp(tokens)), 0) + x,
    "self-attention": lambda tokens, x: transformer(tokens, x)[:, -1],
    "sliding window": lambda tokens, x: tf.reduce_mean(transformer(tokens[:, -4:], x), 1),
    "padded behind": lambda tokens, x: fixed_window(tokens, x, before=False),
    "padded in front": lambda tokens, x: fixed_window(tokens, x, before=True),
    "einsum": lambda tokens, x: tf.einsum("...l,...lw->...w", tf.cos(tf.cast(tokens, "float32")), embed(tokens)) + x,
    "convolution": lambda tokens, x: tf.nn.conv1d(embed(tokens), weights(3, WIDTH, WIDTH), 1, "SAME")[:, -1] + x,
    "joined twice": lambda tokens, x: embed(tf.concat([tokens, tokens + 0, tokens[:, :1]], 1)[:, -2]) + x,
    "sum from the back": lambda tokens, x: tf.cumsum(embed(tokens), 1, reverse=True)[:, 0] + x,
    "in a branch": lambda tokens, x: tf.cond(x[0, 0] > 0, lambda: tf.reduce_mean(embed(tokens), 1), lambda: x) + x,
}


@pytest.mark.parametrize("name", READERS)
def test_body_sees_only_the_real_tokens(bench, name):
    decoder = decoder_with(READERS[name])
    result = built(bench, decoder, x=batch_of(WIDTH))
    assert result.counts["Loop"] == 1
    assert_decodes_alike(result, decoder, [(1, WIDTH), (3, WIDTH)], count=4)


@pytest.mark.parametrize("target", ["rtx", "jetpack4", "jetpack5"])
def test_cache_that_starts_empty(bench, dialect, target):
    def decoder(x):
        def body(i, token, tokens, keys, values):
            new = (embed(token) + x + tf.constant(weights(STEPS, WIDTH))[i : i + 1])[:, None]
            keys, values = tf.concat([keys, dense(new, 3)], 1), tf.concat([values, dense(new, 4)], 1)
            bias = tf.constant(weights(1, 1, STEPS, STEPS))[:, :, i : i + 1, : i + 1]
            token = pick(new + attend(new, keys, values, bias))[:, 0]
            return i + 1, token, tf.concat([tokens, token[:, None]], 1), keys, values

        empty = tf.zeros([2, 0, WIDTH])
        start = 0, tf.ones([2], "int32"), tf.zeros([2, 0], "int32"), empty, empty
        _, _, tokens, keys, _ = while_loop(lambda i, token, *_: (i < STEPS) & ~is_end(token[0]), body, *start)
        return padded(tokens, STEPS), tf.reduce_mean(keys, 1)

    result = built(bench, decoder, dialect, {"target": target}, x=spec(2, WIDTH))
    assert result.counts["Loop"] == 1
    assert_decodes_alike(result, decoder, [(2, WIDTH)], count=6)


def test_prompt_of_open_length(bench):
    def decoder(x):
        prompt = tf.cast(x[:, :, 0] > 0, "int32")
        return decoder_with(READERS["self-attention"], lambda _: prompt, limit=16)(x[:, 0])

    result = built(bench, decoder, options={"input": "x=1..2..3x1..4..16x8"}, x=spec(None, None, WIDTH))
    assert_decodes_alike(result, decoder, [(1, 1, WIDTH), (3, 7, WIDTH), (2, 16, WIDTH)], count=3)


def test_end_mark_that_is_not_appended(bench):
    @tf.function
    def decoder(x):
        tokens = tf.ones([1, 1], "int32")
        for _ in tf.range(STEPS):
            tf.autograph.experimental.set_loop_options(shape_invariants=[(tokens, tf.TensorShape([1, None]))])
            token = pick(transformer(tokens, x)[:, -1])
            if is_end(token[0]):
                break
            tokens = tf.concat([tokens, token[:, None]], 1)
        return padded(tokens, STEPS + 1)

    assert_decodes_alike(built(bench, decoder, x=spec(1, WIDTH)), decoder)


def test_append_that_is_skipped_on_the_way_is_refused(bench):
    def decoder(x):
        def body(i, tokens):
            token = pick(transformer(tokens, x * tf.cast(i, "float32"))[:, -1])
            return i + 1, tf.cond(is_end(token[0]), lambda: tokens, lambda: tf.concat([tokens, token[:, None]], 1))

        return padded(while_loop(lambda i, _: i < 600, body, 0, tf.ones([1, 1], "int32"))[1], 601)

    with pytest.raises(trtprep.ConversionError, match="the data decides the shape"):
        built(bench, decoder, options={"validate": False}, x=spec(1, WIDTH))


def test_keras_layers_on_the_whole_prefix(bench):
    layers = tf_keras.layers
    tf_keras.utils.set_random_seed(0)
    tokens = tf_keras.Input([None], dtype="int32")
    x = layers.Embedding(7, WIDTH, "random_normal", mask_zero=True)(tokens) * 20
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True))
    model = tf_keras.Model(tokens, layers.Dense(WIDTH)(x))
    decoder = decoder_with(lambda tokens, x: model(tokens)[:, -1] + x)
    path = bench.saved_model(lambda x: dict(zip("ab", decoder(x))), model.weights, x=batch_of(WIDTH))
    assert_decodes_alike(bench.convert(path, "build"), decoder, [(1, WIDTH), (3, WIDTH)], count=3)


def test_long_loop_that_reads_a_prefix_of_a_fixed_buffer(bench):
    def decoder(x):
        def body(i, tokens):
            token = pick(transformer(tokens[:, :i], x)[:, i - 1])
            return i + 1, tf.where(tf.equal(tf.range(50), i), token[:, None], tokens)

        return tf.while_loop(lambda i, _: i < 50, body, [1, tf.ones([2, 50], "int32")])[1]

    result = built(bench, decoder, x=spec(2, WIDTH))
    assert result.counts["Loop"] == 1
    assert_decodes_alike(result, decoder, [(2, WIDTH)], count=3)


@pytest.mark.parametrize(
    ("read", "reason"),
    [
        (lambda tokens, x: embed(tf.reverse(tokens, [1])[:, 0]) + x, "ReverseV2.*an axis that grows"),
        (lambda tokens, x: embed(tf.reshape(tokens, [-1])[-1]) + x, "StridedSlice.*merged"),
        (lambda tokens, x: embed(tf.roll(tokens, 1, 1)[:, 0]) + x, "Roll.*no rule"),
    ],
)
def test_op_that_would_read_the_padding_is_refused(bench, read, reason):
    with pytest.raises(trtprep.ConversionError, match=f"grows at each step.*{reason}"):
        built(bench, decoder_with(read), x=batch_of(WIDTH))
