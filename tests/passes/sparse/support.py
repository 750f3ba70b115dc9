"""Padded ids to feed, and a check that a model became one whose shapes follow from its inputs' shapes."""

import numpy as np

from tests.passes.lengths.support import all_ops, assert_like_tensorflow

WORDS = 9
WIDTH = 5


def bags(batch_sizes=(1, 4), width=WIDTH, pad=0):
    """Yield ids whose rows are full, empty, padded at the end, and padded anywhere."""
    random = np.random.default_rng(0)
    for batch in batch_sizes:
        ids = random.integers(1, WORDS, (batch, width))
        lengths = random.integers(0, width + 1, (batch, 1))
        last_row_empty = np.arange(batch)[:, None] < batch - 1
        for is_id in (True, False, np.arange(width) < lengths, random.random(ids.shape) < 0.6, last_row_empty):
            yield {"ids": np.where(is_id, ids, pad).astype("int64")}


def assert_fixed_and_right(result, feeds):
    assert not {"NonZero", "Unique", "Compress"} & set(all_ops(result.onnx.graph))
    assert_like_tensorflow(result, feeds)
