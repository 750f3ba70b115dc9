"""Signatures, names, kinds of weights, cuts, and files that are damaged."""

import json
import random
import struct
import zipfile

import numpy as np
import pytest
import tensorflow as tf

import trtprep
from trtprep.sources.tflite import ops

from tests.sources.tflite.support import (
    Builder,
    converter_of,
    exported,
    interpreted,
    run_onnx,
    table,
    tflite_of,
)
from tests.support import assert_close, batch_of, data_for, small_cnn, spec, weights

IMAGES = batch_of(8, 8, 3)


@pytest.fixture(scope="module")
def cnn():
    return tflite_of(small_cnn, IMAGES)


def converted(bench, content, until="export", **options):
    path = bench.folder / "model.tflite"
    path.write_bytes(content)
    return bench.convert(path, until, **options)


@pytest.fixture(scope="module")
def two_signatures(tmp_path_factory):
    module, folder = tf.Module(), str(tmp_path_factory.mktemp("saved"))
    module.encode = tf.function(lambda picture: {"code": small_cnn(picture)}, input_signature=[IMAGES])
    module.decode = tf.function(lambda b, a: {"sum": a + b, "difference": a - b}, input_signature=[spec(5), spec(5)])
    tf.saved_model.save(module, folder, {"encode": module.encode, "decode": module.decode})
    return tf.lite.TFLiteConverter.from_saved_model(folder).convert()


def test_each_signature_by_its_keys(bench, two_signatures):
    encoder = converted(bench, two_signatures, "build", signature="encode")
    assert (encoder.inputs, encoder.outputs) == ({"picture": [-1, 8, 8, 3]}, {"code": [-1, 5]})
    assert_close(encoder.run({"picture": data_for(IMAGES, 4)}), [small_cnn(data_for(IMAGES, 4))])
    decoder = converted(bench, two_signatures, signature="decode")
    a, b = weights(5), weights(5, seed=1)
    assert_close(dict(zip(decoder.outputs, decoder.run({"a": a, "b": b}))), {"sum": a + b, "difference": a - b})


def test_signature_must_be_chosen_and_must_exist(bench, two_signatures):
    with pytest.raises(trtprep.InputError, match=r"(?s)the signatures 'decode', 'encode'.*--signature decode"):
        converted(bench, two_signatures)
    with pytest.raises(trtprep.InputError, match=r"(?s)no signature 'encod'.*encode"):
        converted(bench, two_signatures, signature="encod")


def test_names_that_tensorflow_does_not_allow(bench):
    builder = Builder()
    first = builder.op("NEG", [builder.input([3], name="in:0")], [builder.tensor([3], name="a b;fused/c")])
    twins = [builder.op(op, first, [builder.tensor([3], name="_same")])[0] for op in ("EXP", "SIN")]
    builder.output(*twins)
    result = converted(bench, builder.content())
    assert (list(result.inputs), len(result.outputs)) == (["in:0"], 2)
    x = weights(3)
    assert_close(result.run({"in:0": x}), [np.exp(-x), np.sin(-x)])
    assert list(converted(bench, builder.content(), output="a b;fused/c").outputs) == ["a b;fused/c"]


# With blocks of halves, the converter writes a file for which its own interpreter gives NaN.
@pytest.mark.parametrize(("block", "is_half"), [(1, False), (1, True), (4, False)])
def test_sparse_weights(tmp_path, block, is_half):
    matrix = weights(32, 16) * (weights(32 // block, 16, seed=1) > 0.6).repeat(block, 0)
    converter = converter_of(lambda x: tf.nn.relu(x @ matrix), spec(2, 32))
    converter.optimizations = [tf.lite.Optimize.EXPERIMENTAL_SPARSITY]
    if is_half:
        converter.optimizations.append(tf.lite.Optimize.DEFAULT)
        converter.target_spec.supported_types = [tf.float16]
    content = converter.convert()
    assert len(content) < len(tflite_of(lambda x: tf.nn.relu(x @ matrix), spec(2, 32))) - 500
    assert_close(run_onnx(exported(content, tmp_path), [weights(2, 32)]), *interpreted(content, [weights(2, 32)]))


def test_cuts_are_run_by_the_interpreter(bench, cnn, monkeypatch):
    result = converted(bench, cnn, output="Mean")
    assert (result.outputs, result.report.stage("export").status) == ({"Mean": [-1, 4]}, "passed")
    assert converted(bench, cnn, input="Mean").inputs == {"Mean": [-1, 4]}
    # So a wrong rule shows on either side of a cut.
    monkeypatch.setitem(ops._RULES, "MEAN", lambda op, x, axes: tf.reduce_max(x, axes))
    monkeypatch.setitem(ops._RULES, "FULLY_CONNECTED", lambda op, x, kernel, bias: -tf.matmul(x, kernel.T))
    for cut in ({"output": "Mean"}, {"input": "Mean"}):
        with pytest.raises(trtprep.ConversionError, match="other answers"):
            converted(bench, cnn, **cut)


def test_cut_inside_an_op_is_unverified(bench):
    builder = Builder()
    options = table("AddOptions", fusedActivationFunction=1)
    builder.output(*builder.op("ADD", [builder.input([3]), weights(3)], [builder.tensor([3], name="sum")], options))
    stage = converted(bench, builder.content(), output="sum/AddV2").report.stage("export")
    assert stage.status == "unverified"
    assert any("inside an op" in check.detail for check in stage.checks)


def test_in_an_archive_with_frames_and_a_lower_precision(bench, cnn):
    with zipfile.ZipFile(bench.folder / "download.zip", "w") as archive:
        archive.writestr("detect.tflite", cnn)
        archive.writestr("labelmap.txt", "cat")
    options = {"frame": "1x20x30x3", "std": 255, "precision": "fp16", "target": "jetpack5"}
    result = bench.convert(bench.folder / "download.zip", **options)
    assert (result.report.source_format, result.report.stage("export").status) == ("TFLite model", "passed")


def test_labels_appended_as_a_zip_do_not_make_it_an_archive(bench, cnn):
    """That is how TFLite's metadata writer stores them."""
    path = bench.folder / "with_metadata.tflite"
    path.write_bytes(cnn)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("labels.txt", "cat")
    assert bench.convert(path).report.stage("export").status == "passed"


def test_inspect_and_debug(tmp_path, command, cnn, monkeypatch):
    path = tmp_path / "model.tflite"
    path.write_bytes(cnn)
    code, printed, _ = command("inspect", path, "--json")
    assert (code, json.loads(printed)["blockers"]) == (0, [])
    assert command("debug", path)[0] == 0
    monkeypatch.setitem(ops._RULES, "MEAN", lambda op, x, axes: tf.reduce_max(x, axes))
    code, printed, _ = command("debug", path)
    assert (code, "the first tensor that differs from the source is 'Mean/" in printed) == (1, True), printed


def test_truncated_at_any_place(bench, cnn):
    for length in range(8, len(cnn) - 16, 53):
        with pytest.raises(trtprep.InputError, match="damaged or truncated TFLite file"):
            converted(bench, cnn[:length], "freeze")


def test_damaged_bytes_give_an_error_or_a_checked_model(bench, cnn):
    outcomes = set()
    for seed in range(60):
        draw, content = random.Random(seed), bytearray(cnn)
        content[draw.randrange(8, len(cnn)) // 4 * 4] = draw.choice([0, 1, 2, 127, 255])
        try:
            outcomes.add(converted(bench, bytes(content), "freeze").report.stage("freeze").status)
        except trtprep.TrtprepError as error:
            outcomes.add(type(error))
    assert {"passed", trtprep.InputError} <= outcomes


def with_shared_weights(builder):
    builder.constant(np.zeros(2**20, "int8"))
    for _ in range(600):
        builder.tensor([2**20], "int8", buffer=1)


def with_graphs_that_double(builder):
    for position in range(1, 24):
        builder.op("WHILE", [], [], table("WhileOptions", condSubgraphIndex=position, bodySubgraphIndex=position))
        builder.new_graph()


@pytest.mark.parametrize(
    ("add", "message"),
    [
        (lambda builder: builder.tensor([2**20, 2**20]), "past the 2,147,483,648 elements"),
        (lambda builder: builder.tensor([2**15, 2**15], isVariable=True), "that it does not store"),
        (lambda builder: builder.tensor([2**15, 2**15], sparsity=table("SparsityParameters")), "does not store"),
        (with_shared_weights, "that it does not store"),
        (with_graphs_that_double, "over 2,000,000 nodes"),
        (lambda builder: builder.op("WHILE", [], [], table("WhileOptions")), "graph 0 runs itself"),
        (lambda builder: builder.op("NEG", [99], [0]), "refers to tensor 99"),
        (lambda builder: builder.op("NEG", [builder.tensor([3])], [1]), "nothing gives the tensor"),
        (lambda builder: builder.op("ADD", [0, weights(5)], [1]), "the op ADD that gives 't1' does not fit"),
        (lambda builder: builder.op("SPLIT", [np.int32(0), 0], [1], table("SplitOptions", numSplits=2**30)), "SPLIT"),
    ],
)
def test_what_a_small_file_declares_is_refused_quickly(bench, add, message):
    builder = Builder()
    builder.output(*builder.op("NEG", [builder.input([3])], [builder.tensor([3])]))
    add(builder)
    with pytest.raises(trtprep.TrtprepError, match=message):
        converted(bench, builder.content())


def test_list_that_is_longer_than_the_file(bench):
    builder = Builder()
    for _ in range(77):
        builder.tensor()
    content = builder.content()
    assert content.count(struct.pack("I", 77)) == 1
    with pytest.raises(trtprep.InputError, match=r"it declares 1,000,00. parts"):
        converted(bench, content.replace(struct.pack("I", 77), struct.pack("I", 10**6)))
