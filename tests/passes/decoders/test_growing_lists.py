"""Lists that a loop appends to, until an end mark or a bound."""

import numpy as np
import pytest
import tensorflow as tf

import trtprep

from tests.passes.decoders.support import WIDTH, advance, assert_decodes_alike, built, is_end, padded, pick, transformer
from tests.support import batch_of, spec

STEPS = 12


def new_list(dtype="int32", size=0, **options):
    return tf.TensorArray(dtype, size, dynamic_size=True, clear_after_read=False, **options)


def decode(x, goes_on, write=lambda items, i, token: items.write(i, token), items=None, **options):
    def body(i, state, done, items):
        token = pick(state)
        return i + 1, advance(state, token), done | is_end(token), write(items, i, token)

    start = 0, x, tf.zeros_like(x[:, 0], "bool"), new_list() if items is None else items
    return tf.while_loop(lambda i, _, done, items: goes_on(i, items) & ~tf.reduce_all(done), body, start, **options)[3]


def as_rows(items, length=STEPS + 3):
    return padded(tf.transpose(items.stack()), length)


def by_counter(x):
    return as_rows(decode(x, lambda i, _: i < STEPS))


def by_maximum_iterations(x):
    return as_rows(decode(x, lambda *_: True, maximum_iterations=STEPS))


def by_inclusive_limit(x):
    return as_rows(decode(x, lambda i, _: tf.logical_not(i + 1 > STEPS)))


def by_its_own_size(x):
    items = decode(x, lambda _, items: items.size() <= STEPS, lambda items, _, token: items.write(items.size(), token))
    return as_rows(items), items.size()


def with_marks_around(x):
    mark = tf.ones_like(x[:, 0], "int32")
    items = decode(
        x, lambda i, _: i < STEPS, lambda items, i, token: items.write(i + 1, token), new_list().write(0, mark)
    )
    return as_rows(items.write(items.size(), mark * 5))


def from_a_list_with_some_room(x):
    return as_rows(decode(x, lambda i, _: i < STEPS, items=new_list(size=3, element_shape=[x.shape[0]])))


def after_a_prompt(x):
    prompt = new_list().unstack(tf.cast(tf.transpose(x[:, :2]) > 0, "int32"))
    return as_rows(decode(x, lambda i, _: i < STEPS, lambda items, i, token: items.write(i + 2, token), prompt))


def joined(x):
    return padded(decode(x, lambda i, _: i < STEPS).concat(), STEPS * x.shape[0], axis=0)


def by_a_flag_that_the_counter_sets(x):
    def body(i, state, done, items):
        token = pick(state)
        return i + 1, advance(state, token), done | is_end(token) | (i + 1 >= STEPS), items.write(i, token)

    start = [0, x, tf.zeros_like(x[:, 0], "bool"), new_list()]
    return as_rows(tf.while_loop(lambda i, _, done, items: ~tf.reduce_all(done), body, start)[3])


def by_a_clipped_number_from_the_data(x):
    limit = tf.clip_by_value(tf.reduce_sum(tf.cast(x > 0, "int32")) * 2, 1, STEPS)
    return as_rows(decode(x, lambda i, _: i < limit))


def skipping_blanks(x):
    """A transducer writes only the tokens that are not blank."""

    def body(i, count, state, items):
        token = pick(state)
        items, count = tf.cond(token[0] > 2, lambda: (items.write(count, token), count + 1), lambda: (items, count))
        return i + 1, count, advance(state, token), items

    first = new_list().write(0, tf.zeros([x.shape[0]], "int32"))
    return as_rows(tf.while_loop(lambda i, *_: i < 600, body, [0, 1, x, first])[3], 601)[:, :STEPS]


DECODERS = [
    by_counter,
    by_maximum_iterations,
    by_inclusive_limit,
    by_its_own_size,
    with_marks_around,
    from_a_list_with_some_room,
    after_a_prompt,
    joined,
    by_a_flag_that_the_counter_sets,
    by_a_clipped_number_from_the_data,
    skipping_blanks,
]


@pytest.mark.parametrize("decoder", DECODERS)
def test_list_gets_a_buffer_and_a_count(bench, dialect, decoder):
    result = built(bench, decoder, dialect, x=spec(2, WIDTH))
    assert result.counts["Loop"] == 1
    assert result.changed_by("bound_growing_lists")
    assert_decodes_alike(result, decoder, [(2, WIDTH)], count=3 if decoder is skipping_blanks else 12)


@pytest.mark.parametrize("target", ["rtx", "jetpack4", "jetpack6"])
def test_open_batch_and_padded_output(bench, target):
    def decoder(x):
        return tf.transpose(decode(x, lambda i, _: i < STEPS).stack(), [0, 1])

    result = built(bench, decoder, options={"target": target, "pad_output": {"y0": STEPS}}, x=batch_of(WIDTH))
    counts = set()
    for seed in range(12):
        x = np.random.default_rng(seed).standard_normal((1 + seed % 3, WIDTH), "float32")
        tokens, count = result.run({"x": x})
        np.testing.assert_array_equal(tokens[:count], decoder(tf.constant(x)))
        counts.add(int(count))
    assert min(counts) < max(counts) == STEPS


def test_bound_may_follow_from_an_open_length(bench):
    def decoder(x):
        return as_rows(decode(tf.reduce_sum(x, 1), lambda i, _: i < 2 * tf.shape(x)[1]), 20)

    result = built(bench, decoder, options={"input": "x=2x1..4..10x8"}, x=spec(2, None, WIDTH))
    assert_decodes_alike(result, decoder, [(2, 1, WIDTH), (2, 10, WIDTH)])


def test_fixed_number_of_steps_needs_no_padding(bench):
    def decoder(x):
        def body(i, state, items):
            return i + 1, advance(state, pick(state)), items.write(i, pick(state))

        return tf.while_loop(lambda i, *_: i <= 600, body, (1, x, new_list().write(0, [0, 0])))[2].stack()

    result = built(bench, decoder, x=spec(2, WIDTH))
    assert result.outputs == {"y0": [601, 2]}


def test_output_of_varying_length_is_refused_with_the_length_that_holds_it(bench):
    with pytest.raises(trtprep.ConversionError, match=f"--pad-output y0={STEPS}"):
        built(bench, lambda x: decode(x, lambda i, _: i < STEPS).stack(), x=spec(2, WIDTH))


def test_translator_that_stacks_its_list_at_each_step(bench):
    """The loop of TensorFlow's Transformer tutorial, with AutoGraph's form of `for` and `break`."""

    @tf.function
    def translate(x):
        items = new_list().write(0, tf.constant([1]))
        for i in tf.range(40):
            token = pick(transformer(tf.transpose(items.stack()), x)[:, -1:, :])
            items = items.write(i + 1, token[0])
            if is_end(token[0, 0]):
                break
        return as_rows(items, 41)

    result = built(bench, translate, x=spec(1, WIDTH))
    assert result.counts["Loop"] == 1
    assert_decodes_alike(result, translate)
