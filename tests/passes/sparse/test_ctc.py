"""Greedy CTC decoding in the engine, and the cut that leaves a beam search to the host."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from trtprep import ConversionError

from tests.passes.sparse.support import assert_fixed_and_right
from tests.support import batch_of, spec, weights

FRAMES, CLASSES = 7, 4
LOGITS = batch_of(FRAMES, CLASSES)


def readings(batch_sizes=(1, 3), frames=FRAMES):
    """Yield logits that are random, tied, and all for one class, which may be the blank."""
    random = np.random.default_rng(0)
    for batch in batch_sizes:
        logits = random.standard_normal((batch, frames, CLASSES))
        for each in (logits, logits.round(), *(logits + 9 * np.eye(CLASSES)[[0, -1], None, None])):
            yield {"x": each.astype("float32")}


def all_frames(x):
    return tf.fill(tf.shape(x)[:1], tf.shape(x)[1])


def greedy(x, lengths=None, **how):
    (labels,), scores = tf.nn.ctc_greedy_decoder(
        tf.transpose(x, [1, 0, 2]), all_frames(x) if lengths is None else lengths, **how
    )
    return labels, scores


def to_full_width(labels, x):
    return tf.sparse.to_dense(tf.SparseTensor(labels.indices, labels.values, tf.shape(x, "int64")[:2]), -1)


@pytest.mark.parametrize("how", [{}, {"merge_repeated": False}, {"blank_index": 0}, {"blank_index": -2}], ids=str)
def test_labels_and_scores_within_each_rows_length(bench, how):
    def model(x):
        lengths = tf.reduce_sum(tf.cast(x[..., 1] > -0.5, "int32"), 1)
        labels, scores = greedy(x, lengths, **how)
        return to_full_width(labels, x), labels.dense_shape, scores

    assert_fixed_and_right(bench.exported(model, x=LOGITS), readings())


def test_keras_decoders_build_with_an_open_number_of_frames(bench):
    def model(x):
        (labels,), _ = tf_keras.backend.ctc_decode(tf.nn.softmax(x), all_frames(x))
        return labels[:, :5], keras.ops.ctc_decode(x, all_frames(x))[0]

    result = bench.built(model, options={"input": "x=1..2..4x2..7..30x4"}, x=batch_of(None, CLASSES))
    assert_fixed_and_right(result, [*readings(), *readings(frames=2), *readings(frames=19)])


def test_a_width_that_varies_is_cut_and_padded_by_the_model(bench):
    def model(x):
        labels = tf.sparse.to_dense(greedy(x)[0], -1)[:, :4]
        return tf.pad(labels, [[0, 0], [0, 4 - tf.shape(labels)[1]]], constant_values=-1)

    assert_fixed_and_right(bench.exported(model, x=LOGITS), readings())


@pytest.mark.parametrize("logits", [LOGITS, spec(3, FRAMES, CLASSES)], ids=["open", "fixed"])
def test_the_refusal_of_a_width_that_varies_gives_the_flag_that_pads_it(bench, logits):
    def model(x):
        return tf.sparse.to_dense(greedy(x)[0], -1)

    with pytest.raises(ConversionError, match=f"--pad-output y0={FRAMES}") as refusal:
        bench.built(model, x=logits)
    result = bench.exported(model, options=refusal.value.options, x=logits)
    for feeds in readings([3]):
        labels, count = result.run(feeds)
        assert labels.shape == (3, FRAMES)
        np.testing.assert_array_equal(labels[:, :count], model(feeds["x"]))


def test_the_sparse_labels_as_outputs(bench):
    def model(x):
        labels, _ = greedy(x)
        return labels.indices, labels.values, labels.dense_shape

    result = bench.exported(model, options={"pad_output": ["y0=21", "y1=21"]}, x=LOGITS)
    for feeds in readings():
        indices, values, shape, count, _ = result.run(feeds)
        for got, want in zip((indices[:count], values[:count], shape), model(feeds["x"])):
            np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("writer", ["TensorFlow", "Keras 2", "Keras 3"])
def test_a_beam_search_is_cut_off_at_the_models_own_logits(bench, writer):
    def model(x):
        scores = tf.nn.softmax(x @ weights(CLASSES, CLASSES), name="letters")
        if writer == "Keras 3":
            return keras.ops.ctc_decode(scores, all_frames(scores), "beam_search")[0]
        if writer == "Keras 2":
            return tf_keras.backend.ctc_decode(scores, all_frames(scores), greedy=False)[0]
        return tf.sparse.to_dense(tf.nn.ctc_beam_search_decoder(tf.transpose(scores, [1, 0, 2]), all_frames(x))[0][0])

    with pytest.raises(ConversionError, match="beam search") as refusal:
        bench.exported(model, x=LOGITS)
    assert refusal.value.options == {"output": ["letters"]}
