"""What the operator sweep can't show: whole models, real files, validation and the shape of the result."""

import os
import re
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import trtprep

from tests.support import assert_close, batch_of, conv, graph_def_of, graph_mode, spec, tf1, weights

KEYS = np.array([[700, 5, 2**40], [-3, 6, 41]])


def static_table():
    return tf.lookup.StaticHashTable(
        tf.lookup.KeyValueTensorInitializer([41, 2**40, 700], [1.5, 2.5, 3.5], "int64"), -1
    )


def mutable_table():
    table = tf.lookup.experimental.MutableHashTable("int64", "float32", -1)
    table.insert(tf.constant([41, 2**40, 700], "int64"), [1.5, 2.5, 3.5])
    return table


def assert_looks_up(result):
    assert result.report.stage("export").status == "passed"
    assert_close(result.run({"x": KEYS}), np.array([[3.5, -1, 2.5], [-1, -1, 1.5]], "float32"))


@pytest.mark.parametrize("make", [static_table, mutable_table])
def test_integer_table_of_a_saved_model(bench, make):
    table = make()
    path = bench.saved_model(lambda x: table.lookup(x), [table], x=batch_of(3, dtype="int64"))
    assert_looks_up(bench.convert(path, "build"))


def test_integer_table_of_a_function_and_of_a_frozen_graph(bench):
    table = static_table()
    function = tf.function(lambda x: table.lookup(x)).get_concrete_function(batch_of(3, dtype="int64"))
    assert_looks_up(bench.convert(function))
    path = bench.frozen(lambda x: static_table().lookup(x), "v1", x=batch_of(3, dtype="int64"))
    assert_looks_up(bench.convert(path, output="y0"))


def test_integer_table_read_from_an_asset(bench):
    (bench.folder / "ids.txt").write_text("700\n41\n")
    index = tf.lookup.TextFileIndex
    lines = tf.lookup.TextFileInitializer(
        str(bench.folder / "ids.txt"), "int64", index.WHOLE_LINE, "int64", index.LINE_NUMBER
    )
    table = tf.lookup.StaticHashTable(lines, 9)
    path = bench.saved_model(lambda x: table.lookup(x), [table], x=batch_of(3, dtype="int64"))
    (bench.folder / "ids.txt").unlink()
    assert_close(bench.convert(path).run({"x": KEYS}), np.array([[0, 9, 9], [9, 9, 1]]))


def test_table_that_the_model_writes_is_refused(bench):
    table = mutable_table()

    def remember(x):
        table.insert(x, tf.cast(x, "float32"))
        return table.lookup(x + 1)

    with pytest.raises(trtprep.ConversionError, match="LookupTable"):
        bench.convert(bench.saved_model(remember, [table], x=batch_of(3, dtype="int64")), validate=False)


def test_table_that_nothing_fills_is_refused(bench):
    def model(x):
        handle = tf.raw_ops.HashTableV2(key_dtype="int64", value_dtype="int64")
        return tf.raw_ops.LookupTableFindV2(table_handle=handle, keys=x, default_value=np.int64(0))

    with pytest.raises(trtprep.ConversionError, match="LookupTableFindV2"):
        bench.exported(model, options={"validate": False}, x=batch_of(3, dtype="int64"))


def test_weights_stored_in_8_bits_fold_like_any_other(bench):
    stored = tf.quantization.quantize(weights(3, 3, 3, 64), -2, 2, "quint8", "MIN_FIRST")

    def model(x):
        codes, low, high = (tf.constant(part.numpy(), part.dtype) for part in stored)
        return tf.nn.conv2d(x, tf.quantization.dequantize(codes, low, high, "MIN_FIRST"), 1, "SAME") * weights(64)

    result = bench.built(model, x=batch_of(4, 4, 3))
    assert result.ops == ["Transpose", "Conv", "Transpose"]
    result.assert_matches()


def test_deep_quantisation_aware_model_converts(bench):
    def model(x):
        for layer in range(12):
            x = tf.quantization.fake_quant_with_min_max_vars(tf.nn.relu6(conv(x, 16, seed=layer) / 4), 0.0, 6.0)
        return tf.reduce_mean(x, [1, 2]) @ weights(16, 5)

    result = bench.built(model, x=batch_of(32, 32, 3))
    assert result.counts["Transpose"] == 1
    result.assert_matches(tolerance=2e-3)


def test_16_bit_audio_enters_as_int32(bench):
    result = bench.built(lambda x: tf.cast(x * 300, "float32") / 32768, x=batch_of(4, dtype="int16"))
    assert result.report.inputs[0].dtype == "int32"
    assert "can't bind int16, so 'x' is int32" in result.notices
    samples = np.array([[-32768, -200, 109, 110]], "int16")
    assert_close(result.run({"x": samples.astype("int32")}), (samples * np.int16(300) / 32768).astype("float32"))


def test_narrow_integers_are_carried_through_a_loop(bench, dialect):
    def model(x):
        return tf.while_loop(lambda i, y: i < tf.shape(x)[0], lambda i, y: (i + 1, y * 3 + x), (0, x))[1]

    bench.built(model, dialect, x=batch_of(5, dtype="uint8")).assert_matches()


def test_model_that_needs_float64_fails_its_check(bench):
    with pytest.raises(trtprep.ConversionError, match="ONNX model gives other answers"):
        bench.exported(lambda x: tf.sin((x + 1e9) - 1e9), x=batch_of(3, dtype="float64"))


def test_gelu_keeps_the_form_that_tensorrt_fuses(bench):
    result = bench.exported(lambda x: keras.activations.gelu(x), options={"target": "trt8"}, x=batch_of(9))
    assert result.counts["Erf"] == 1
    result.assert_matches()


def test_long_transform_keeps_its_matrices_small(bench):
    result = bench.built(lambda x: tf.abs(tf.signal.rfft(x)), x=batch_of(16_384))
    assert (result.folder / "model.onnx").stat().st_size < 1e6
    result.assert_matches()


def test_complex_values_pass_through_a_branch_or_are_refused_by_name(bench):
    def model(x):
        spectrum = tf.cond(x[0] > 0, lambda: tf.signal.rfft(x), lambda: tf.signal.rfft(-x), name="choice")
        return tf.abs(spectrum * spectrum)

    with pytest.raises(trtprep.ConversionError, match=r"^can't export node 'choice' \(If\): .* real and imaginary"):
        bench.exported(model, x=spec(8))


def test_grouped_3d_convolution_that_only_xla_runs_is_checked_at_export(bench):
    x = keras.Input((3, 4, 4, 4), name="x")
    model = keras.Model(x, keras.layers.Conv3D(4, 2, groups=2)(x))
    result = bench.convert(model, "export", model, {"x": batch_of(3, 4, 4, 4)})
    assert [stage.status for stage in result.report.stages[:3]] == ["unverified", "unverified", "passed"]
    result.assert_matches()


def test_dilated_transposed_convolution_is_unverified_without_onednn(bench):
    def model(x):
        return tf.nn.conv2d_transpose(x, weights(3, 3, 2, 4), [1, 7, 9, 2], 1, dilations=2)

    command = [sys.executable, "-m", "trtprep", "convert", bench.frozen(model, x=spec(1, 7, 9, 4)), "-o", "out"]
    environment = os.environ | {"TF_ENABLE_ONEDNN_OPTS": "0"}
    done = subprocess.run(command, cwd=bench.folder, env=environment, capture_output=True, text=True, check=True)
    assert re.search(r"export +unverified", done.stdout)


def test_sizes_that_round_in_float64_hold_across_the_profile(bench):
    crop = tf.function(lambda x: tf.image.central_crop(x, 0.6)).get_concrete_function(spec(None, 4, 1))
    result = bench.convert(crop, "build", input="x=5..60x4x1")
    assert result.changed_by("round_sizes_exactly")
    for height in range(5, 61):
        image = np.zeros((height, 4, 1), "float32")
        assert result.run({"x": image})[0].shape == crop(image).shape


def test_samples_hit_the_keys_of_a_table(bench):
    with graph_mode() as graph:
        tf.identity(static_table().lookup(tf1.placeholder("int64", [None, 9], "x")), "y")
    result = bench.convert(bench.save(graph.as_graph_def()), output="y")
    assert set(np.load(result.folder / "golden.npz")["out/y"].ravel()) == {-1, 1.5, 2.5, 3.5}


@pytest.mark.parametrize("scales", [False, True])
def test_batch_norm_of_2015_that_tensorflow_has_retired(bench, scales):
    vectors = [weights(3), weights(3, seed=1) ** 2, weights(3, seed=2), weights(3, seed=3)]

    graph_def = graph_def_of(lambda x: [x, *map(tf.constant, vectors)], x=batch_of(2, 2, 3))
    graph_def.versions.producer = 0
    norm = graph_def.node.add(name="norm", op="BatchNormWithGlobalNormalization", input=[f"y{n}" for n in range(5)])
    norm.attr["variance_epsilon"].f = 1e-3
    norm.attr["scale_after_normalization"].b = scales
    norm.attr["T"].type = tf.float32.as_datatype_enum
    result = bench.convert(bench.save(graph_def), "build", output="norm")
    assert result.report.stage("export").status == "passed"


@pytest.mark.parametrize("zeros", [tf.zeros_like, lambda x: tf.zeros([tf.shape(x)[0], 3])])
def test_branch_that_returns_zeros_builds(bench, dialect, zeros):
    def model(x):
        in_both_branches = tf.cond(tf.reduce_mean(x) > 0.5, lambda: zeros(x), lambda: zeros(x) + 1)
        in_one_branch = tf.cond(x[0, 0] > 0, lambda: x * 2, lambda: zeros(x))
        return in_both_branches, in_one_branch

    bench.built(model, dialect, x=batch_of(3)).assert_matches()


@pytest.mark.parametrize(
    "write",
    [
        lambda table, rows: table.scatter_nd_add([[1], [1], [3]], rows),
        lambda table, rows: table.scatter_sub(tf.IndexedSlices(rows, [0, 4, 0])),
        lambda table, rows: table.scatter_update(tf.IndexedSlices(rows[0, 0], [2, 4])),
    ],
)
def test_scatter_into_a_variable_is_state_like_any_other(bench, write):
    table = tf.Variable(weights(5, 2))
    result = bench.convert(bench.saved_model(lambda x: write(table, x) * 2, [table], x=spec(3, 2)), "build", state="io")
    assert result.report.stage("export").status == "passed"


def test_bfloat16_model_computes_in_float32(bench):
    x = keras.Input((6, 6, 3), name="x")
    features = keras.layers.Conv2D(4, 3, dtype="mixed_bfloat16")(x)
    y = keras.layers.Dense(3, dtype="mixed_bfloat16")(features)
    result = bench.convert(keras.Model(x, y), "build")
    assert (result.report.stage("export").status, result.report.outputs[0].dtype) == ("passed", "float32")
    with np.load(result.folder / "golden.npz") as golden:
        assert {array.dtype.name for array in golden.values()} == {"float32"}
