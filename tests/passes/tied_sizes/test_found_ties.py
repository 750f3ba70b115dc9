"""Ties that the graph needs are found, and no others."""

import numpy as np
import pytest
import tensorflow as tf

from trtprep import InputError

from tests.passes.tied_sizes.support import NAMED, STEP_INPUTS, assert_step_matches, step, symbols
from tests.support import assert_close, spec, weights

SEQUENCE = spec(None, None, 4)


def tied(bench, function, shapes, dialect="v2", **specs):
    """Return the symbols in the ONNX file. Other tests check the answers."""
    return symbols(bench.exported(function, dialect, {"input": shapes, "validate": False}, **specs))


def test_mask_is_as_long_as_the_cache_and_the_new_tokens(bench):
    result = bench.exported(step, options={"input": ["ids=-1x1..4", "cache=2x-1x0..5..9x4"]}, **STEP_INPUTS)
    assert symbols(result) == {
        "cache": "2,batch,cache_dim2,4",
        "ids": "batch,ids_dim1",
        "mask": "batch,cache_dim2+ids_dim1",
        "y0": "batch,ids_dim1,4",
        "y1": "2,batch,cache_dim2+ids_dim1,4",
    }
    mask = result.report.inputs[2]
    assert mask.profile == {"min": [1, 1], "opt": [1, 6], "max": [8, 13]}
    assert mask.profiles == []
    assert [tuple(tie.values()) for tie in mask.ties] == [(0, "batch", 0), (1, "cache_dim2", 0), (1, "ids_dim1", 0)]
    assert result.changed_by("tied_sizes")[:3] == ["cache[1]", "ids[0]", "mask[0]"]
    assert_step_matches(result, batch=3, past=0, new=2)
    assert_step_matches(result, batch=2, past=7, new=3)


@pytest.mark.parametrize(("batch", "ends"), [(1, [1, 1]), ("2..5", [2, 5])])
def test_cache_follows_the_batch_and_the_mask(bench, batch, ends):
    options = {"batch": batch, "input": ["ids=-1x1", "mask=-1x1..9"], "validate": False}
    cache = bench.rewritten(step, options=options, **STEP_INPUTS).report.inputs[0]
    assert (cache.profile["min"], cache.profile["max"]) == ([2, ends[0], 0, 4], [2, ends[1], 8, 4])


def test_heads_folded_into_the_batch(bench):
    def attend(query, keys, mask):
        folded = tf.reshape(keys, [tf.shape(query)[0] * 2, -1, 4])
        scores = tf.matmul(tf.reshape(query, [-1, 1, 4]), folded, transpose_b=True)
        return tf.reshape(scores, [tf.shape(query)[0], 2, -1]) + mask[:, None]

    specs = {"query": spec(None, 2, 4), "keys": spec(None, 2, None, 4), "mask": spec(None, None)}
    found = tied(bench, attend, ["mask=-1x1..9"], **specs)
    assert found["mask"].split(",") == found["keys"].split(",")[::2] == ["batch", "keys_dim2"]
    at_batch_1 = bench.rewritten(attend, options={"input": "mask=-1x9", "batch": 1, "validate": False}, **specs)
    assert at_batch_1.inputs["keys"] == [1, 2, 9, 4]


def test_image_and_mask_keep_their_ties_through_rename_and_nchw(bench):
    options = {"input": "image=-1x4..9x4..9x3", "rename": "image=frame", "nchw": "frame"}
    specs = {"image": spec(None, None, None, 3), "mask": spec(None, None, None)}
    found = symbols(bench.exported(lambda image, mask: image * mask[..., None], options=options, **specs))
    assert (found["frame"], found["mask"]) == ("batch,3,frame_dim2,frame_dim3", "batch,frame_dim2,frame_dim3")


@pytest.mark.parametrize("dialect", ["v1", "v2"])
def test_state_of_a_loop_has_the_batch_of_the_sequence(bench, dialect):
    def recurrent(x, state):
        return tf.scan(lambda h, each: tf.tanh(each + h @ weights(4, 4)), tf.transpose(x, [1, 0, 2]), state[0])

    found = tied(bench, recurrent, ["x=1..3x2..6x4"], dialect, x=SEQUENCE, state=spec(1, None, 4))
    assert found["state"] == "1,batch,4"


def test_state_follows_a_batch_of_1_but_a_length_does_not_follow_a_gain(bench):
    found = tied(bench, lambda x, state: x + state[0], ["x=1x4"], x=spec(None, 4), state=spec(2, None, 4))
    assert found["state"] == "2,1,4"
    with pytest.raises(InputError, match="input 'x' has open dimensions"):
        tied(bench, tf.multiply, ["gain=1"], x=spec(None, None), gain=spec(None))


def test_states_of_a_streaming_convolution(bench):
    def stream(x, first, second):
        x = tf.nn.conv1d(tf.concat([first[0], x], 1), weights(3, 4, 4), 1, "VALID", dilations=2)
        return tf.nn.conv1d(tf.concat([second[0], x], 1), weights(3, 4, 4), 1, "VALID")

    found = tied(bench, stream, ["x=-1x2..6x4"], x=SEQUENCE, first=spec(1, None, 4, 4), second=spec(1, None, 2, 4))
    assert (found["first"], found["second"]) == ("1,batch,4,4", "1,batch,2,4")


def test_tie_is_followed_past_a_slice_of_a_table(bench):
    def embed(x, mask):
        return (x + tf.constant(weights(16, 4))[: tf.shape(x)[1]]) * mask

    found = tied(bench, embed, ["x=-1x1..9x4"], x=SEQUENCE, mask=SEQUENCE)
    assert found["x"] == found["mask"]


def test_multiple_of_a_size(bench):
    found = tied(bench, lambda a, b: tf.tile(a, [1, 2, 1]) + b, ["a=-1x1..5x4"], a=SEQUENCE, b=SEQUENCE)
    assert found["b"] == "batch,2*a_dim1,4"


def test_branches_that_both_need_a_tie(bench):
    def masked(x, mask):
        return x + tf.cond(tf.shape(x)[1] > 1, lambda: mask + tf.cumsum(x, 1), lambda: mask * 2)

    found = tied(bench, masked, ["x=-1x1..5x4"], x=SEQUENCE, mask=SEQUENCE)
    assert found["x"] == found["mask"]


def sums(a, b):
    return tf.reduce_sum(a, 1) + tf.reduce_sum(b, 1)


UNTIED_LENGTHS = {
    "reduced": sums,
    "joined": lambda a, b: tf.concat([a, b], 1),
    "attended": lambda a, b: tf.matmul(a, b, transpose_b=True) @ b,
    "broadcast against 1": lambda a, b: a[:, :, None] * b[:, None] + a[:, :, None] * b[:, None, :1],
    "only if they are equal": lambda a, b: tf.cond(
        tf.equal(tf.shape(a)[1], tf.shape(b)[1]), lambda: tf.reduce_sum(a * b, 1), lambda: sums(a, b)
    ),
}


@pytest.mark.parametrize("name", UNTIED_LENGTHS)
def test_lengths_with_one_range_stay_independent(bench, name):
    function = UNTIED_LENGTHS[name]
    options = {"input": ["a=-1x1..5x4", "b=-1x1..5x4"], "validate": False}
    result = bench.exported(function, options=options, a=SEQUENCE, b=SEQUENCE)
    assert [symbols(result)[each].split(",")[1] for each in "ab"] == ["a_dim1", "b_dim1"]
    feeds = {"a": weights(2, 3, 4), "b": weights(2, 5, 4)}
    assert_close(result.run(feeds), [function(*map(tf.constant, feeds.values()))])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"input": "b=1x4"}, ["batch,4", "1,4"]),
        ({"input": ["a=2..8x4", "b=1..8x4"]}, ["a_dim0,4", "b_dim0,4"]),
        ({"input": ["a=[n,4]", "b=[m,4]"], "size": "n=1..8,m=1..8"}, ["n,4", "m,4"]),
    ],
)
def test_an_axis_may_be_left_to_broadcast(bench, options, expected):
    result = bench.exported(tf.add, options=options, a=spec(None, 4), b=spec(None, 4))
    assert [symbols(result)[name] for name in "ab"] == expected
    assert result.run({"a": np.ones((3, 4), "float32"), "b": np.ones((1, 4), "float32")})[0].shape == (3, 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"input": ["ids=-1x1", "cache=2x-1x1..8x4", "mask=-1x1..8"]},
            r"axis 1 of 'mask' must be 2..2..9, since axis 2 of 'cache' is 1..1..8.* given as 1..1..8",
        ),
        (
            {"input": ["ids=-1x1", "cache=2x1..2x1..8x4"], "batch": "1..4"},
            r"axis 0 of 'ids' must be 1..1..2, since axis 1 of 'cache' is 1..1..2",
        ),
        (
            {"input": ["ids=-1x1", "cache=[2,batch,past,4]", "mask=[batch,past+2]"], "size": "past=1..8"},
            r"'cache'.* to equal axis 1 of 'mask' \(past\+2\), but one is 2..2..9 and the other is 3..3..10",
        ),
        (
            {"input": [*NAMED, "mask=[batch,past+new+1]"], "size": "past=1..8,new=1..2"},
            r"'ids'.*'cache'.*'mask' \(new\+past\+1\), but they always differ by 1",
        ),
        (
            {"input": ["ids=-1x1..3", "cache=[2,batch,past,4]", "mask=[batch,past+1]"], "size": "past=1..8"},
            r"'ids'.*'cache'.*'mask' \(past\+1\), but one is 2..2..11 and the other is 2..2..9",
        ),
    ],
)
def test_contradictions_name_the_inputs(bench, options, message):
    with pytest.raises(InputError, match=message):
        bench.exported(step, options=options, **STEP_INPUTS)


def test_narrower_range_of_a_sum_is_widened_with_a_notice(bench):
    options = {"input": ["ids=1x1..8", "cache=2x1x0..23x4", "mask=1x1..24"]}
    result = bench.exported(step, options=options, **STEP_INPUTS)
    assert "axis 1 of 'mask' is widened from 1..1..24 to 1..1..31" in result.notices
    assert_step_matches(result, batch=1, past=20, new=4)


def test_example_sizes_keep_the_ties(bench):
    with pytest.raises(InputError) as caught:
        bench.exported(step, options={"input": "ids=-1x2"}, **STEP_INPUTS)
    shapes = dict(text.split("=") for text in caught.value.options["input"])
    _, batch, past, _ = shapes["cache"].split("x")
    assert (batch, shapes["mask"]) == ("-1", f"-1x{int(past) + 2}")
