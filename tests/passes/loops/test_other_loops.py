import pytest
import tensorflow as tf

from tests.support import batch_of, conv, spec, weights


def converge(x):
    def step(count, y, change):
        following = tf.tanh(y @ weights(4, 4) * 0.3 + x)
        return count + 1, following, tf.reduce_max(tf.abs(following - y))

    count, y, _ = tf.while_loop(lambda count, y, change: change > 1e-2, step, [0, x, 1.0])
    return y, count


def nested(x):
    def outer(i, y):
        return i + 1, tf.while_loop(lambda j, z: j < i, lambda j, z: (j + 1, tf.sin(z) + x), [0, y])[1]

    return tf.while_loop(lambda i, y: i < 10, outer, [0, x])[1]


def branching(x):
    def step(i, y):
        return i + 2, tf.cond(tf.reduce_sum(y) > 0, lambda: y - 1, lambda: tf.cos(y))

    return tf.while_loop(lambda i, y: i < 25, step, [1, x])[1]


def early_exit(x):
    def step(i, y, written):
        return i + 1, y * 0.5, written.write(i, y)

    start = [0, x, tf.TensorArray(tf.float32, 20)]
    return tf.while_loop(lambda i, y, _: (i < 20) & (tf.reduce_max(tf.abs(y)) > 0.1), step, start)[2].stack()


def reads_its_own_list(x):
    def step(i, written):
        return i + 1, written.write(i, tf.tanh(written.read(i - 1) + written.read(i // 2)))

    start = tf.TensorArray(tf.float32, 12, clear_after_read=False).write(0, x)
    return tf.while_loop(lambda i, _: i < 12, step, [1, start])[1].gather([11, 3])


def appending(x):
    def step(i, y, written):
        return i + 1, tf.sin(y), written.write(i, y)

    start = [0, x, tf.TensorArray(tf.float32, 0, dynamic_size=True)]
    return tf.while_loop(lambda i, *_: i < tf.shape(x)[0] + 1, step, start)[2].concat()


def images(x):
    start = conv(tf.reshape(x, [-1, 2, 2, 1]))
    return tf.while_loop(lambda i, y: i < 10, lambda i, y: (i + 1, tf.tanh(conv(y)) + start), [0, start])[1]


def squares(x):
    start = x[:, :, None] * x[:, None] * weights(4, 4)
    return tf.while_loop(lambda i, y: i < 10, lambda i, y: (i + 1, tf.sin(tf.transpose(y, [0, 2, 1]))), [0, start])[1]


KEPT = {
    "until it converges": converge,
    "scan": lambda x: tf.scan(lambda total, row: total * 0.5 + row, x),
    "scan backwards": lambda x: tf.scan(lambda total, row: total * 0.5 + row, x, tf.ones(4), reverse=True),
    "foldl": lambda x: tf.foldl(lambda total, row: tf.sin(total) + row, x),
    "foldr": lambda x: tf.foldr(lambda total, row: tf.sin(total) + row, x),
    "nested": nested,
    "with a branch": branching,
    "early exit": early_exit,
    "reads its own list": reads_its_own_list,
    "appends": appending,
    "convolves": images,
    "transposes": squares,
    "scan inside a map": lambda x: tf.map_fn(lambda row: tf.scan(lambda a, b: tf.sin(a) + b, tf.tile(row, [3])), x),
}


@pytest.mark.parametrize(("function", "is_flat"), [(images, False), (squares, True)])
def test_tensor_of_three_axes_is_carried_as_a_vector(bench, dialect, function, is_flat):
    result = bench.built(function, dialect, options={"skip": "unroll_loops"}, x=spec(2, 4))
    assert bool(result.changed_by("flatten_carries")) == is_flat
    result.assert_matches()


@pytest.mark.parametrize("name", KEPT)
def test_loop_is_kept_builds_and_says_why(bench, dialect, name):
    function = KEPT[name]
    result = bench.built(function, dialect, x=batch_of(4))
    assert "Loop" in result.ops
    assert "stays a loop in the engine: not batched (" in result.notices
    assert "not unrolled (" in result.notices
    result.assert_matches(tf.function(function, autograph=False))


def growing(steps):
    """Return a loop that adds a column to its tensor `steps(x)` times."""

    def model(x):
        def step(i, y):
            return i + 1, tf.concat([y, tf.tanh(tf.reduce_sum(y, 1, True))], 1)

        shapes = [tf.TensorShape([]), tf.TensorShape([None, None])]
        return tf.while_loop(lambda i, y: i < steps(x), step, [0, x], shapes)[1]

    return model


def grid(x):
    def row(i, written):
        def cell(j, inner):
            return j + 1, inner.write(i * 4 + j, x[:, i] * x[:, j])

        return i + 1, tf.while_loop(lambda j, _: j < 4, cell, [0, written])[1]

    return tf.while_loop(lambda i, _: i < 3, row, [0, tf.TensorArray(tf.float32, 0, dynamic_size=True)])[1].stack()


UNROLLED = {
    "short": lambda x: tf.while_loop(lambda i, y: i > 0, lambda i, y: (i - 2, tf.sin(y)), [5, x])[1],
    "short scan": lambda x: tf.scan(lambda total, column: total * column, tf.transpose(x)),
    "growing": growing(lambda x: 30),
    "nested, filling one list": grid,
    "fold inside a map": lambda x: tf.map_fn(lambda row: tf.foldl(lambda a, b: tf.sin(a) + b, row), x),
}


@pytest.mark.parametrize("name", UNROLLED)
def test_loop_is_unrolled_and_says_so(bench, dialect, name):
    result = bench.built(UNROLLED[name], dialect, x=batch_of(4))
    assert "Loop" not in result.ops
    assert "is unrolled into" in result.notices
    assert result.inputs == {"x": [-1, 4]}
    result.assert_matches()


@pytest.mark.parametrize("steps", [lambda x: 600, tf.size])
def test_growing_loop_past_the_cap_gets_a_buffer(bench, steps):
    result = bench.built(growing(steps), x=batch_of(4))
    assert result.counts["Loop"] == 1
    result.assert_matches()


def array(size=3):
    return tf.TensorArray(tf.float32, size, infer_shape=False, clear_after_read=False)


LISTS = {
    "split and read": lambda x, at: array(2).split(x, [1, 2]).read(1),
    "split and concat": lambda x, at: array(2).split(x, [1, 2]).concat() * 2,
    "unstack and concat": lambda x, at: array().unstack(x).concat(),
    "scatter and gather": lambda x, at: array().scatter([2, 0, 1], x).gather([0, 2]),
    "write and stack": lambda x, at: array(2).write(1, x).write(0, x * x).stack(),
    "size": lambda x, at: x * tf.cast(array().unstack(x).size(), tf.float32),
    "read at run time": lambda x, at: array().write(0, x).write(1, -x).write(2, x * x).read(at[0]),
    "gather at run time": lambda x, at: array().unstack(x).gather(at),
    "scatter at run time": lambda x, at: array().scatter((tf.range(3) + at[0]) % 3, x).stack(),
}


@pytest.mark.parametrize("name", LISTS)
def test_lists_outside_loops(bench, dialect, name):
    def model(x, at):
        # Adding `at` keeps it an input of the models that don't read it.
        return LISTS[name](x, tf.clip_by_value(at, 0, 2)) + tf.cast(at[0], tf.float32)

    result = bench.built(model, dialect, {"output": "y0"}, x=spec(3, 4), at=spec(2, dtype="int32"))
    result.assert_matches(batch_sizes=(1, 2, 3))
