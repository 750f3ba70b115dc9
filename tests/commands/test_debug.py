"""`trtprep debug`."""

import json

import numpy as np
import pytest
import tensorflow as tf

from trtprep.export import own_ops
from trtprep.passes import schedule
from trtprep.passes.definitions import rewrite

from tests.support import batch_of, conv, small_cnn, spec, weights


@pytest.fixture
def debug(command, bench):
    def run(path, *flags, **feeds):
        np.savez(bench.folder / "data.npz", **feeds)
        code, printed, _ = command(
            "debug", path, "--json", *flags, *["--data", bench.folder / "data.npz"] * bool(feeds)
        )
        found = json.loads(printed)
        return code, found | {"statuses": {check["name"]: check["status"] for check in found["checks"]}}

    return run


def test_clean_model(bench, debug):
    code, found = debug(bench.frozen(small_cnn, images=batch_of(6, 6, 3)))
    assert (code, found["faults"], found["mismatch"]) == (0, [], None)
    assert found["statuses"] == dict.fromkeys(["op by op", "freeze", "rewrite", "export"], "passed")


def test_first_nan_is_named_with_its_inputs(bench, debug, command):
    path = bench.frozen(lambda x: tf.math.log(tf.subtract(x, 1.0, "less"), "log") * 2, x=batch_of(3))
    code, found = debug(path, x=[[2, 3, 4], [5, 0.5, 9]])
    (fault,) = found["faults"]
    assert (code, fault["node"], fault["op"], fault["position"], fault["reaches"]) == (1, "log", "Log", [1, 1], ["y0"])
    assert [(each["name"], each["min"], each["max"], each["at_fault"]) for each in fault["inputs"]] == [
        ("less", -0.5, 8, "-0.5")
    ]
    assert found["statuses"]["op by op"] == "passed"
    printed = command("debug", path, "--data", bench.folder / "data.npz")[1]
    assert "First, node 'log' (Log) yields NaN" in printed
    assert "less: float32 2x3, -0.5 to 8" in printed


def test_iteration_of_nested_loops(bench, debug, dialect):
    def model(x):
        def row(values):
            return tf.scan(lambda total, value: tf.divide(total, value, "ratio"), values, 1.0)

        return tf.map_fn(row, x)

    x = np.ones((3, 5))
    x[2, 3] = 0
    (fault,) = debug(bench.frozen(model, dialect, x=batch_of(5)), x=x)[1]["faults"]
    assert "ratio" in fault["node"]
    assert [step["iteration"] for step in fault["steps"]] == [2, 3]
    assert (fault["result"]["infinities"], fault["inputs"][1]["zeros"], fault["reaches"]) == (1, 1, ["y0"])


def test_masked_nan_is_told_from_the_one_that_reaches_the_output(bench, debug):
    def model(x):
        safe = tf.where(x > 0, tf.sqrt(x, "root"), 0.0)
        return tf.exp(safe * 100, "overflow")

    faults = debug(bench.frozen(model, x=batch_of(2)), x=[[-1, 4]])[1]["faults"]
    assert [(fault["node"], fault["reaches"]) for fault in faults] == [("root", []), ("overflow", ["y0"])]


def test_infinity_in_a_mask_is_no_fault_until_it_makes_nan(bench, debug):
    path = bench.frozen(lambda x: tf.nn.softmax(tf.where(x > 0, x, -np.inf), name="weights"), x=batch_of(2))
    assert debug(path, x=[[1, -1]])[1]["faults"] == []
    assert [fault["node"] for fault in debug(path, x=[[-1, -1]])[1]["faults"]] == ["weights"]


def test_nan_in_the_data_behind_a_numeric_check(bench, debug):
    path = bench.saved_model(lambda x: tf.debugging.check_numerics(x * 2, "bad") + 1, x=batch_of(2))
    code, found = debug(path, x=[[1, np.nan]])
    assert (code, found["faults"][0]["node"], found["faults"][0]["op"]) == (1, "x", "Input")
    assert found["statuses"]["op by op"] == "unverified"


def test_op_that_fails_is_named(bench, debug):
    path = bench.frozen(lambda i: tf.gather([1.0, 2.0], i, name="pick"), i=spec(1, dtype="int32"))
    code, found = debug(path, i=[7])
    assert code == 1
    assert "node 'pick' (GatherV2) fails" in found["checks"][0]["detail"]


def deep(images):
    return conv(tf.tanh(conv(tf.nn.elu(conv(images), "middle"), seed=1)), seed=2)


def test_first_wrong_tensor_in_the_onnx_file(bench, debug, monkeypatch):
    monkeypatch.setitem(own_ops.OWN_MAPPINGS, "Elu", lambda node, inputs, build: build.op("Relu", *inputs))
    code, found = debug(bench.frozen(deep, images=batch_of(5, 6, 3)))
    assert (code, found["statuses"]["rewrite"], found["statuses"]["export"]) == (1, "passed", "failed")
    assert [found["mismatch"][key] for key in ("stage", "tensor", "op")] == ["export", "middle", "Elu"]


def test_flatten_that_is_stored_in_another_order_is_not_blamed(bench, debug, monkeypatch):
    def classifier(images):
        features = conv(images)
        flat = tf.reshape(features, [-1, features.shape[1:].num_elements()])
        return tf.tanh(tf.nn.elu(flat @ weights(flat.shape[1], 7)))

    monkeypatch.setitem(own_ops.OWN_MAPPINGS, "Elu", lambda node, inputs, build: build.op("Relu", *inputs))
    _, found = debug(bench.frozen(classifier, images=batch_of(5, 6, 3)))
    assert found["mismatch"]["op"] == "Elu"


def test_first_wrong_tensor_after_a_rewrite(bench, debug, monkeypatch):
    wrong = rewrite("wrong", ("Elu",))(lambda node, editor: editor.op("Relu", *node.inputs))
    monkeypatch.setattr(schedule, "REWRITE_STAGE", [*schedule.REWRITE_STAGE, wrong])
    found = debug(bench.frozen(deep, images=batch_of(5, 6, 3)))[1]["mismatch"]
    assert (found["stage"], found["tensor"]) == ("rewrite", "middle")


def test_stage_that_cannot_run_is_reported_as_not_compared(bench, debug):
    code, found = debug(bench.frozen(conv, images=batch_of(None, None, 3)))
    assert (code, found["statuses"]["rewrite"], found["statuses"]["export"]) == (0, "passed", "unverified")
