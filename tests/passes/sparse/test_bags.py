"""Embedding bags, and other sparse and ragged tensors between dense inputs and outputs."""

import numpy as np
import pytest
import tensorflow as tf

from trtprep import ConversionError

from tests.passes.lengths.support import all_ops
from tests.passes.sparse.support import WIDTH, WORDS, assert_fixed_and_right, bags
from tests.support import batch_of, spec, weights

TABLE = weights(WORDS, 3)
IDS = batch_of(WIDTH, dtype="int64")


def sparse(ids):
    return tf.sparse.from_dense(ids)


def floats(ids):
    return tf.sparse.from_dense(tf.cast(ids, "float32"))


def ragged(ids):
    return tf.RaggedTensor.from_tensor(ids, padding=0)


def embedded(ids):
    return tf.gather(TABLE, ragged(ids))


def weighted(ids):
    return sparse(ids).with_values(tf.cast(sparse(ids).values, "float32") - 2)


def by_lengths(ids):
    return tf.RaggedTensor.from_tensor(ids, lengths=ids[:, 0] - 1)


def safe_lookup(ids, given_weights=None, **how):
    return tf.nn.safe_embedding_lookup_sparse(tf.constant(TABLE), ids, given_weights, **how)


BY_MASK = {
    "mean": lambda ids: safe_lookup(sparse(ids)),
    "sqrtn with a default": lambda ids: safe_lookup(sparse(ids), combiner="sqrtn", default_id=2),
    "sum with a largest norm": lambda ids: safe_lookup(sparse(ids), combiner="sum", max_norm=0.5),
    "weighted mean": lambda ids: safe_lookup(sparse(ids), weighted(ids)),
    "weighted sqrtn": lambda ids: safe_lookup(sparse(ids), weighted(ids), combiner="sqrtn"),
    "negative ids": lambda ids: safe_lookup(sparse(ids - 3)),
    "sequence": lambda ids: safe_lookup(sparse(ids[..., None])),
    "ragged sum": lambda ids: tf.reduce_sum(embedded(ids), 1),
    "ragged mean": lambda ids: tf.reduce_mean(embedded(ids), 1),
    "ragged max": lambda ids: tf.maximum(tf.reduce_max(embedded(ids), 1), -9),
    "ragged lookup": lambda ids: safe_lookup(ragged(ids)),
    "ragged by lengths": lambda ids: tf.reduce_sum(tf.gather(TABLE, by_lengths(ids)), 1),
    "to dense": lambda ids: tf.sparse.to_dense(sparse(ids).with_values(60 // sparse(ids).values), -1),
    "sparse sum": lambda ids: tf.sparse.reduce_sum(floats(ids), 1),
    "sparse max": lambda ids: tf.sparse.reduce_max(floats(-ids), 1),
    "sparse product": lambda ids: tf.sparse.sparse_dense_matmul(floats(ids), weights(WIDTH, 2)),
    "sparse times dense": lambda ids: tf.sparse.to_dense(floats(ids) * weights(WIDTH)),
    "sparse plus dense": lambda ids: tf.sparse.add(floats(ids), tf.cast(ids, "float32")),
    "sparse counts": lambda ids: tf.math.bincount(
        sparse(ids), minlength=WORDS, maxlength=WORDS, axis=-1, dtype="int64"
    ),
}


@pytest.mark.parametrize("name", BY_MASK)
def test_entries_that_a_mask_picks_stay_in_place(bench, name):
    result = bench.exported(BY_MASK[name], ids=IDS)
    assert_fixed_and_right(result, bags())
    assert not {"Loop", "ScatterND", "TopK"} & set(all_ops(result.onnx.graph))


def test_a_bag_builds_with_an_open_batch_and_length(bench):
    def model(ids):
        return tf.reduce_mean(embedded(ids), 1), safe_lookup(sparse(ids))

    result = bench.built(model, options={"input": "ids=1..4..64x1..5..50"}, ids=batch_of(None, dtype="int64"))
    assert_fixed_and_right(result, [*bags(), *bags(width=1), *bags(width=17)])
    assert "Loop" not in result.ops


BY_PADDING = {
    "to tensor": lambda ids: embedded(ids).to_tensor(shape=[None, 7, 3]),
    "to tensor, cut": lambda ids: ragged(ids).to_tensor(-1, shape=[3, 2]),
    "to tensor, then reduced": lambda ids: tf.reduce_sum(embedded(ids).to_tensor(1.0), 1),
    "masked": lambda ids: tf.ragged.boolean_mask(ids, ids > 3).to_tensor(shape=[None, WIDTH]),
    "to sparse": lambda ids: safe_lookup(ragged(ids).to_sparse()),
    "ragged counts": lambda ids: tf.math.bincount(
        ragged(ids), minlength=WORDS, maxlength=WORDS, axis=-1, dtype="int64"
    ),
    "indicator": lambda ids: tf.sparse.to_indicator(sparse(ids), WORDS),
    "sliced": lambda ids: tf.sparse.to_dense(tf.sparse.slice(sparse(ids), [0, 1], [9, 3])),
    "transposed": lambda ids: tf.sparse.to_dense(tf.sparse.transpose(sparse(ids))),
    "computed product": lambda ids: tf.sparse.sparse_dense_matmul(floats(ids), tf.cast(ids, "float32"), adjoint_b=True),
    "all rows together": lambda ids: tf.reduce_sum(embedded(ids).flat_values, 0),
    "ranges": lambda ids: tf.ragged.range(tf.minimum(ids[:, 0], 8)).to_tensor(shape=[None, 8]),
}


@pytest.mark.parametrize("name", BY_PADDING)
def test_entries_that_move_are_padded(bench, name):
    assert_fixed_and_right(bench.exported(BY_PADDING[name], ids=IDS), bags())


def test_weights_with_a_mask_of_their_own_pair_with_the_ids_in_order(bench):
    def model(ids):
        return safe_lookup(sparse(ids), sparse(ids).with_values(floats(ids[:, ::-1]).values))

    assert_fixed_and_right(bench.exported(model, ids=IDS), bags())


def test_a_lookup_that_is_not_safe_leaves_out_the_empty_rows_at_the_end(bench):
    def model(ids):
        return tf.nn.embedding_lookup_sparse(tf.constant(TABLE), sparse(ids), None)

    result = bench.exported(model, options={"pad_output": "y0=4"}, ids=IDS)
    ids = np.array([[1, 2, 0, 0, 0], [0] * 5, [0, 3, 0, 0, 0], [0] * 5])
    rows, count = result.run({"ids": ids})
    assert count == 3
    np.testing.assert_allclose(rows[:3], model(ids), atol=1e-6)


def test_a_unique_that_is_undone_is_left_out(bench):
    def model(ids):
        distinct, numbers = tf.unique(tf.reshape(ids, [-1]))
        return tf.gather(tf.tanh(tf.gather(TABLE, distinct)), numbers)

    assert_fixed_and_right(bench.exported(model, ids=IDS), bags())


def test_a_ragged_output_is_padded_along_its_ragged_axis(bench):
    result = bench.exported(lambda ids: ragged(ids).to_tensor(), options={"pad_output": "y0=6"}, ids=IDS)
    rows, count = result.run({"ids": np.array([[1, 2, 0, 0, 0], [0, 0, 3, 0, 0]])})
    assert (rows.tolist(), count) == ([[1, 2, 0, 0, 0, 0], [0, 0, 3, 0, 0, 0]], 3)


def test_entries_that_are_fed_as_a_list_may_be_in_any_rows(bench):
    def model(places, ids):
        return safe_lookup(tf.SparseTensor(places, ids, [4, 3]))

    feeds = {"places": np.array([[2, 1], [0, 0], [2, 2], [1, 0]]), "ids": np.array([1, 2, 5, -1])}
    np.savez(bench.folder / "entries.npz", **feeds)
    specs = {"places": spec(4, 2, dtype="int64"), "ids": spec(4, dtype="int64")}
    assert_fixed_and_right(bench.exported(model, options={"data": bench.folder / "entries.npz"}, **specs), [feeds])


def test_filled_rows_that_are_returned_are_refused(bench):
    with pytest.raises(ConversionError, match="Keep the ids in a dense matrix"):
        bench.exported(lambda ids: tf.sparse.fill_empty_rows(sparse(ids), 0)[0].values, ids=IDS)


@pytest.mark.parametrize("batch, width", [(None, 1), (None, WIDTH), (4, WIDTH)])
def test_feature_columns(bench, batch, width):
    def column(ids):
        """Make the sparse tensor as a bucketized column does, with an entry for every element."""
        height = tf.shape(ids)[0]
        rows = tf.reshape(tf.tile(tf.expand_dims(tf.range(height), 1), [1, width]), [-1])
        indices = tf.cast(tf.transpose(tf.stack([rows, tf.tile(tf.range(width), [height])])), "int64")
        return tf.SparseTensor(indices, tf.reshape(ids, [-1]), tf.cast(tf.stack([height, width]), "int64"))

    result = bench.exported(lambda ids: safe_lookup(column(ids)), ids=spec(batch, width, dtype="int64"))
    assert_fixed_and_right(result, bags([4], width, pad=-1))
    assert len(result.ops) < 70  # the general form, for entries in any rows, has twice as many


def test_a_table_in_shards(bench):
    def model(ids):
        shards = [tf.constant(TABLE[:5]), tf.constant(TABLE[5:])]
        return tf.nn.safe_embedding_lookup_sparse(shards, sparse(ids))

    assert_fixed_and_right(bench.exported(model, ids=IDS), bags())
