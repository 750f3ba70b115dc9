"""--max-steps, for decoders that only an end mark stops."""

import numpy as np
import pytest
import tensorflow as tf

import trtprep

from tests.passes.decoders.support import built, while_loop
from tests.support import batch_of, small_cnn, spec


def halvings_in_a_list(x):
    """Return x / 2, x / 4 and so on, until the sum is under 1/4. Larger inputs take more steps."""

    def body(i, x, items):
        return i + 1, x / 2, items.write(i, x / 2)

    start = 0, tf.abs(x), tf.TensorArray("float32", 0, dynamic_size=True, element_shape=[3])
    return tf.while_loop(lambda _, x, __: tf.reduce_sum(x) > 0.25, body, start)[2].stack()


def halvings_in_a_tensor(x):
    def body(x, rows):
        return x / 2, tf.concat([rows, x[None] / 2], 0)

    return while_loop(lambda x, _: tf.reduce_sum(x) > 0.25, body, tf.abs(x), tf.zeros([0, 3]))[1]


@pytest.mark.parametrize("decoder", [halvings_in_a_list, halvings_in_a_tensor])
def test_engine_says_when_it_was_cut_short(bench, dialect, decoder):
    result = built(bench, decoder, dialect, {"max_steps": 8, "pad_output": {"y0": 8}}, x=spec(3))
    assert list(result.outputs) == ["y0", "y0_count", "cut_short"]
    assert result.report.stage("export").status == "passed"
    for total, steps in ((0.1, 0), (1.5, 3), (60, 8), (70, 9), (1e6, 22)):
        x = np.array([0.2, -0.3, 0.5], "float32") * np.float32(total)
        rows, count, is_cut_short = result.run({"x": x})
        assert (count, is_cut_short) == (min(steps, 8), steps > 8)
        np.testing.assert_allclose(rows[:count], np.abs(x) / 2.0 ** np.arange(1, count + 1)[:, None])


def test_refusal_prints_flags_that_work(bench, cli, tmp_path):
    path = bench.frozen(halvings_in_a_list, x=spec(3))
    code, _, error = cli(path, "-o", tmp_path / "out")
    assert code == 1
    assert "nothing in the graph bounds its number of steps" in error
    assert "--max-steps 100" in error
    assert "--pad-output y0=100" in error


def test_data_that_passes_the_bound_is_named(bench, tmp_path):
    np.savez(tmp_path / "data.npz", x=np.full(3, 1000, "float32"))
    options = {"max_steps": 8, "pad_output": {"y0": 8}, "data": tmp_path / "data.npz"}
    with pytest.raises(trtprep.ConversionError, match="more steps than --max-steps allows on a sample of 'x=3'"):
        built(bench, halvings_in_a_list, options=options, x=spec(3))


def test_source_that_never_ends_on_generated_samples_is_checked_on_data(bench, tmp_path):
    def until_seven(x):
        def body(x, rows):
            return x + 1, tf.concat([rows, x[None]], 0)

        return tf.reduce_sum(while_loop(lambda x, _: tf.not_equal(x[0], 77.0), body, x, tf.zeros([0, 3]))[1], 0)

    with pytest.raises(trtprep.ConversionError, match="give real ones with --data"):
        built(bench, until_seven, options={"max_steps": 8}, x=spec(3))
    np.savez(tmp_path / "data.npz", x=np.array([72, 1, 2], "float32"))
    result = built(bench, until_seven, options={"max_steps": 8, "data": tmp_path / "data.npz"}, x=spec(3))
    assert "only --data was used" in result.notices


def test_flag_without_a_loop_that_grows_is_refused(bench):
    with pytest.raises(trtprep.InputError, match="no loop that grows"):
        bench.exported(small_cnn, options={"max_steps": 8}, images=batch_of(8, 8, 3))


@pytest.mark.parametrize("typed", ["0", "-3", "2.5", "many", "99999999"])
def test_bad_number_is_refused(cli, tmp_path, typed):
    code, _, error = cli(tmp_path, "-o", tmp_path / "out", f"--max-steps={typed}")
    assert (code, "is not a number of steps" in error) == (2, True)
