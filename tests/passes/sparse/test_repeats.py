"""Length regulators: tf.repeat and masks whose length is computed from the data."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from trtprep import ConversionError

from tests.passes.sparse.support import assert_fixed_and_right
from tests.support import batch_of, spec, weights

PHONES, FEATURES, FRAMES = 5, 4, 12
ONE = spec(PHONES, FEATURES)


def sentences(*batch, phones=PHONES):
    """Yield phones whose durations are short, long, and all 0."""
    random = np.random.default_rng(0)
    for scale, shift in ((1, 0), (1, 1), (2, 2), (0.1, -3)):
        yield {"x": (random.standard_normal((*batch, phones, FEATURES)) * scale + shift).astype("float32")}


def unbounded(x):
    return tf.cast(tf.round(tf.nn.relu(x[..., 0]) * 2), "int32")


def clipped(x):
    return tf.cast(tf.clip_by_value(tf.round(x[..., 0] * 2), 0, 4), "int32")


def padded_to(x, length, axis=0):
    pads = [[0, tf.maximum(length - tf.shape(x)[axis], 0) if at == axis else 0] for at in range(x.shape.rank)]
    return tf.pad(x, pads)


def regulated(x, durations=unbounded):
    return tf.repeat(x, durations(x), axis=0)


def decoded(frames):
    frames = tf.tensordot(frames, weights(FEATURES, 3), 1)
    return tf.nn.conv1d(tf.nn.conv1d(frames, weights(3, 3, 3), 1, "SAME") + 1, weights(3, 3, 2), 1, "SAME")


def by_alignment(x, durations):
    ends = tf.cumsum(durations, 1)
    frames = tf.range(tf.reduce_max(ends))[None, :, None]
    return tf.cast((frames < ends[:, None]) & (frames >= (ends - durations)[:, None]), "float32") @ x


KEPT_BY_THE_MODEL = {
    "slice, pad": lambda x: padded_to(regulated(x)[:FRAMES], FRAMES),
    "pad, slice": lambda x: padded_to(tf.tanh(regulated(x) @ weights(FEATURES, 3)), FRAMES)[:FRAMES],
    "concat, slice": lambda x: tf.concat([regulated(x), tf.ones([FRAMES, FEATURES])], 0)[:FRAMES],
    "with its length": lambda x: (padded_to(regulated(x), FRAMES)[:FRAMES], tf.shape(regulated(x))[0]),
    "with a batch axis": lambda x: padded_to(tf.repeat(x[None], unbounded(x), 1), FRAMES, 1)[:, :FRAMES],
    "mask": lambda x: padded_to(tf.sequence_mask(unbounded(x), dtype="float32")[:, :3], 3, 1),
    "far bound": lambda x: padded_to(regulated(x, lambda x: tf.minimum(unbounded(x), 500))[:FRAMES], FRAMES),
}
PROVED = {
    "sum": lambda x: tf.reduce_sum(regulated(x, clipped), 0),
    "sigmoid": lambda x: tf.reduce_sum(
        regulated(x, lambda x: tf.cast(tf.round(tf.sigmoid(x[:, 0] * 2) * 3), "int32")), 0
    ),
    "convolved": lambda x: padded_to(decoded(regulated(x, lambda x: clipped(x) + 1)[None]), 25, 1),
    "normalised": lambda x: padded_to(
        tf_keras.layers.LayerNormalization(center=False, scale=False)(regulated(x, lambda x: clipped(x) + 1)), 25
    ),
    "last rows": lambda x: padded_to(regulated(x, clipped)[::-1][:3], 3),
    "one count": lambda x: padded_to(tf.repeat(x, clipped(x)[0], 0), 20),
    "mask": lambda x: tf.reduce_sum(tf.sequence_mask(clipped(x), dtype="float32") * 2, 1),
    "of a selection": lambda x: padded_to(regulated(tf.boolean_mask(x, x[:, 1] > 0), clipped), 20),
}


@pytest.mark.parametrize("name", KEPT_BY_THE_MODEL)
def test_only_the_rows_that_the_model_keeps_are_computed(bench, name):
    result = bench.exported(KEPT_BY_THE_MODEL[name], x=ONE)
    assert result.changed_by("pad_varying_lengths")
    assert_fixed_and_right(result, sentences())


@pytest.mark.parametrize("name", PROVED)
def test_a_bound_follows_from_the_limits_of_the_counts(bench, name):
    result = bench.exported(PROVED[name], x=ONE)
    assert result.changed_by("pad_varying_lengths")
    assert_fixed_and_right(result, sentences())


def test_an_open_number_of_phones_builds(bench):
    def model(x):
        return PROVED["sum"](x), KEPT_BY_THE_MODEL["slice, pad"](x)

    result = bench.built(model, options={"input": "x=1..5..40x4"}, x=batch_of(FEATURES))
    assert_fixed_and_right(result, [*sentences(phones=1), *sentences(phones=23)])


BATCHED = {
    "map": lambda x: tf.map_fn(KEPT_BY_THE_MODEL["slice, pad"], x),
    "map to the longest": lambda x: padded_to(
        tf.map_fn(lambda row: padded_to(regulated(row, clipped), tf.reduce_max(tf.reduce_sum(clipped(x), 1))), x), 20, 1
    ),
    "alignment": lambda x: padded_to(by_alignment(x, unbounded(x)), FRAMES, 1)[:, :FRAMES],
    "decoded": lambda x: padded_to(decoded(by_alignment(x, tf.maximum(clipped(x), 1))), 20, 1),
    "same counts": lambda x: padded_to(tf.repeat(x, clipped(x[0]), 1), 20, 1),
    "same counts, cut": lambda x: padded_to(tf.repeat(x, unbounded(x[0]), 1), FRAMES, 1)[:, :FRAMES],
    "ragged": lambda x: tf.RaggedTensor.from_row_lengths(
        regulated(tf.reshape(x, [-1, FEATURES]), clipped), tf.reduce_sum(clipped(x), 1)
    ).to_tensor(shape=[None, FRAMES, FEATURES]),
}


@pytest.mark.parametrize("name", BATCHED)
def test_batches(bench, name):
    result = bench.exported(BATCHED[name], x=batch_of(PHONES, FEATURES))
    assert result.changed_by("pad_varying_lengths")
    assert_fixed_and_right(result, [*sentences(1), *sentences(3)])


def test_an_output_without_a_bound_is_refused_with_the_flag_that_pads_it(bench):
    with pytest.raises(ConversionError, match=r"A longer result is cut(.|\n)*--pad-output y0=100"):
        bench.built(regulated, x=ONE)
    result = bench.exported(regulated, options={"pad_output": f"y0={FRAMES}"}, x=ONE)
    assert f"'y0' may be longer than {FRAMES}" in result.notices
    for feeds in sentences():
        frames, count = result.run(feeds)
        np.testing.assert_array_equal(frames[:count], regulated(feeds["x"])[:FRAMES])


def test_durations_that_are_an_input_get_that_flag_too(bench):
    with pytest.raises(ConversionError, match="--pad-output y0=100"):
        bench.built(lambda x, counts: tf.repeat(x, counts, 0), x=ONE, counts=spec(PHONES, dtype="int32"))


def test_a_mask_takes_the_length_of_the_tensor_that_it_is_for(bench):
    def model(x, lengths):
        return tf.reduce_sum(x * tf.sequence_mask(lengths, dtype="float32")[..., None], 1)

    x = weights(3, PHONES, FEATURES)
    feeds = [{"x": x, "lengths": np.array(lengths, "int32")} for lengths in ([2, PHONES, 0], [1, 0, 1])]
    np.savez(bench.folder / "rows.npz", **feeds[0])
    specs = {"x": batch_of(PHONES, FEATURES), "lengths": batch_of(dtype="int32")}
    assert_fixed_and_right(bench.built(model, options={"data": bench.folder / "rows.npz"}, **specs), feeds)


NEEDS_EVERY_ROW = {
    "sum": lambda x: (tf.reduce_sum(regulated(x), 0), padded_to(regulated(x)[:FRAMES], FRAMES)),
    "reversed": lambda x: padded_to(regulated(x)[::-1][:FRAMES], FRAMES),
    "later rows": lambda x: padded_to(regulated(x)[3:][:FRAMES], FRAMES),
    "softmax": lambda x: padded_to(tf.nn.softmax(regulated(x)[:, 0])[:FRAMES], FRAMES),
    "convolved": lambda x: padded_to(decoded(regulated(x + 9)[None])[:, :FRAMES], FRAMES, 1),
}


@pytest.mark.parametrize("name", NEEDS_EVERY_ROW)
def test_a_result_is_never_computed_from_too_few_rows(bench, name):
    with pytest.raises(ConversionError, match=r"no bound\. Give the length a bound with tf\.minimum"):
        bench.built(NEEDS_EVERY_ROW[name], x=ONE)


@pytest.mark.parametrize("batch", [2, None])
def test_a_buffer_that_is_sliced_by_a_count(bench, batch):
    def model(x):
        steps = tf.transpose(x, [1, 0, 2])[: tf.minimum(tf.reduce_max(unbounded(x)), PHONES)]
        return tf.transpose(steps, [1, 0, 2]), padded_to(tf.transpose(tf.argmax(steps, 2)), 9, 1)

    result = bench.exported(model, options={"pad_output": f"y0={PHONES}"}, x=spec(batch, PHONES, FEATURES))
    assert "may be longer" not in result.notices
    for feeds in sentences(2):
        steps, tokens, count = result.run(feeds)
        for got, want in zip((steps[:, :count], tokens), model(feeds["x"])):
            np.testing.assert_array_equal(got, want)
