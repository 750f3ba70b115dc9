"""Named sizes, empty caches and several profiles, from the flags to the bundle."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest
import tensorflow as tf

from trtprep import Conversion, ConversionError, InputError, TrtprepError
from trtprep.report.terminal import describe_profiles, describe_tensor

from tests.passes.tied_sizes.support import NAMED, STEP_INPUTS, assert_step_matches, step, step_feeds, symbols
from tests.support import assert_close, batch_of, spec, weights

# Together these would reach past the model's positions, so no sample may mix them.
PROMPT_AND_STEP = ["past=0,new=1..8..16", {"past": "1..10..23", "new": 1, "batch": "1..2"}]


def exported_step(bench, **options):
    return bench.exported(step, options={"input": NAMED} | options, **STEP_INPUTS)


def saved(bench, feeds, outputs=()):
    arrays = feeds | {f"out/y{position}": array for position, array in enumerate(outputs)}
    np.savez(bench.folder / "data.npz", **arrays)
    return bench.folder / "data.npz"


def test_prompt_and_step(bench):
    result = exported_step(bench, profile=PROMPT_AND_STEP)
    mask = result.report.inputs[2]
    assert mask.profiles == [
        {"min": [1, 1], "opt": [1, 8], "max": [8, 16]},
        {"min": [1, 2], "opt": [1, 11], "max": [2, 24]},
    ]
    assert mask.profile == {"min": [1, 1], "opt": [1, 8], "max": [8, 39]}
    assert describe_tensor(mask).endswith("tied as [batch,new+past]")
    assert (
        describe_profiles(result.report)[1] == "1: cache=2x1..1..2x1..10..23x4, ids=1..1..2x1, mask=1..1..2x2..11..24"
    )
    checks = {check.name: check for check in result.report.stage("export").checks}
    for name in ("profile 0", "profile 1"):
        assert checks[name].status == "passed" and checks[name].detail.endswith("min, opt, max")
    assert "TensorFlow fails" not in result.notices

    golden = np.load(result.folder / "golden.npz")
    for prefix, past in (("", 0), ("profile1/", 10)):
        feeds = {name: golden[f"{prefix}in/{name}"] for name in STEP_INPUTS}
        assert feeds["cache"].shape[2] == past
        assert_close([golden[f"{prefix}out/y{position}"] for position in (0, 1)], list(step(**feeds)))


def test_golden_file_of_several_profiles_serves_as_data(bench):
    golden = exported_step(bench, profile=PROMPT_AND_STEP).folder / "golden.npz"
    result = exported_step(bench, profile=PROMPT_AND_STEP, data=golden)
    assert any(check.kind == "expected" for check in result.report.stage("export").checks)


def test_fault_at_one_corner_of_a_later_profile_is_caught(bench):
    def wrong_at_20_rows(model):
        graph = gs.import_onnx(model)
        y = graph.outputs[0]
        y.inputs[0].outputs[0] = right = gs.Variable("right", "float32")
        size = graph.layer(op="Size", inputs=[graph.inputs[0]], outputs=["size"])
        hit = graph.layer(op="Equal", inputs=[*size, np.array(20 * 4)], outputs=["hit"])
        off = graph.layer(op="Cast", inputs=hit, outputs=["off"], attrs={"to": onnx.TensorProto.FLOAT})
        graph.layer(op="Add", inputs=[right, *off], outputs=[y])
        return gs.export_onnx(graph.toposort(), ir_version=model.ir_version)

    options = {"profile": ["batch=1", "batch=2..20..9000"], "onnx_edits": wrong_at_20_rows}
    with pytest.raises(ConversionError, match="on x=20x4"):
        bench.exported(tf.tanh, options=options, x=batch_of(4))


def test_profile_that_the_source_fails_on_is_unverified(bench):
    result = exported_step(bench, profile=["past=0,new=1..4", "past=1..5..30,new=1"])
    (check,) = (check for check in result.report.stage("export").checks if check.name == "profile 1")
    assert check.status == "unverified" and "at its max shapes" in check.detail


def test_profiles_of_shapes_and_batches(bench):
    options = {"input": "x=-1x2..5x4", "profile": ["batch=1", "batch=32,x=-1x7x4"]}
    (x,) = bench.exported(tf.tanh, options=options, x=spec(None, None, 4)).report.inputs
    assert [(each["min"], each["max"]) for each in x.profiles] == [([1, 2, 4], [1, 5, 4]), ([32, 7, 4], [32, 7, 4])]


def test_shape_in_one_profile_overrides_the_batch(bench):
    options = {"batch": 4, "profile": ["x=1x3", "x=-1x3"]}
    (x,) = bench.exported(tf.tanh, options=options, x=batch_of(3)).report.inputs
    assert [each["max"] for each in x.profiles] == [[1, 3], [4, 3]]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"profile": ["x=1x5", "batch=2"]}, "given as 5, but it is fixed at 3"), ({"input": "x=0x3"}, "always empty")],
)
def test_sizes_that_the_model_has_no_use_for(bench, options, message):
    with pytest.raises(InputError, match=message):
        bench.exported(tf.tanh, options=options, x=batch_of(3))


def test_names_tie_what_the_graph_does_not(bench):
    def pooled(image, mask):
        return tf.nn.avg_pool1d(image, 4, 4, "VALID") * mask

    options = {
        "input": {"image": ["batch", "4*max_len", 3], "mask": "[batch, max_len, 1]"},
        "size": {"max_len": "1..6"},
    }
    result = bench.exported(pooled, options=options, image=spec(None, None, 3), mask=spec(None, None, 1))
    assert list(symbols(result).values()) == ["batch,4*max_len,3", "batch,max_len,1", "batch,max_len,3"]


@pytest.mark.parametrize("target", ["rtx", "jetpack4"])
def test_empty_cache_through_reshapes(bench, target):
    def regrouped(cache, x):
        batch, past = tf.shape(cache)[0], tf.shape(cache)[1]
        rows = tf.reshape(cache, [-1, 4]) @ weights(4, 4)
        heads = tf.reshape(rows, [past, batch, 2, -1]), tf.reshape(rows, [batch, 2, past, 2])
        return tf.concat([tf.reshape(heads[1], [batch, past, 4]), x], 1), heads[0]

    options = {"input": "cache=-1x0..6x4", "target": target}
    result = bench.exported(regrouped, options=options, cache=spec(None, None, 4), x=batch_of(1, 4))
    for past in (0, 3):
        feeds = {"cache": weights(2, past, 4), "x": weights(2, 1, 4)}
        assert_close(result.run(feeds), list(regrouped(**feeds)))


def test_op_that_takes_no_empty_tensor(bench):
    with pytest.raises(ConversionError, match=r"Some samples leave 'x' empty.*start that range at 1"):
        bench.exported(lambda x: tf.reduce_mean(x, 1), options={"input": "x=-1x0..4"}, x=spec(None, None))


def test_rows_of_data_lie_along_the_batch_axis_of_a_cache(bench):
    feeds = step_feeds(batch=24, past=5, new=1)
    options = {"size": "past=0..8,new=1", "batch": "1..4", "precision": "int8"}
    result = exported_step(bench, data=saved(bench, feeds, step(**feeds)), **options)
    assert np.load(result.folder / "golden.npz")["in/cache"].tolist() == feeds["cache"][:, :4].tolist()
    assert "held-out rows" not in [check.name for check in result.report.stage("export").checks]


def test_data_of_a_later_profile(bench):
    feeds = step_feeds(batch=2, past=5, new=1)
    result = exported_step(bench, profile=PROMPT_AND_STEP, data=saved(bench, feeds))
    golden = np.load(result.folder / "golden.npz")
    assert (golden["in/cache"].shape[2], golden["profile1/in/cache"].shape[2]) == (0, 5)
    assert_step_matches(result, batch=2, past=0, new=5)


def test_data_that_breaks_a_tie(bench):
    feeds = step_feeds(batch=2, past=5, new=1) | {"mask": np.ones((2, 5), "float32")}
    with pytest.raises(InputError, match=r"axis 1 of 'mask' is 5, but .* new\+past = 6, since .*'ids'.*'cache'"):
        exported_step(bench, size="past=0..8,new=1..2", data=saved(bench, feeds))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": "past=0..8"}, r"the size 'new' has no range.\n.*--size new=1..64"),
        ({"profile": {"batch": (1, 4, 8)}}, "the size 'batch' takes one range"),
        ({"profile": ["past=0,new=2", "new=1"]}, "the size 'past' has no range in profile 1"),
        ({"profile": ["past=0,new=2", "pats=1,new=1"]}, r"--profile 'pats'.*\nDid you mean 'past'"),
        ({"profile": ["past=1,new=2", "new=2,past=1..1"]}, "profiles 0 and 1, .* the same shapes"),
        ({"profile": ["past=1,new=2,mask=-1x4"]}, "at ids=.*, mask=-1x4, node 'add_2'"),
        ({"profile": ["past=1..3,new=2,mask=-1x3..4"]}, "axis 1 of 'mask' must be 3..3..5"),
        ({"profile": PROMPT_AND_STEP, "data": step_feeds(2, 5, 3)}, r"--data fits no profile:\n  profile 0: 'cache'"),
        ({"input": ["ids=-1x1", "cache=[2,batch,3,depth]"], "size": "depth=1..4"}, "the model fixes it at 4"),
    ],
)
def test_refusals(bench, options, message):
    if "data" in options:
        options = options | {"data": saved(bench, options["data"])}
    with pytest.raises(TrtprepError, match=message):
        exported_step(bench, **options)


def test_cut_from_python_keeps_the_names(bench):
    path = bench.frozen(step, **STEP_INPUTS)
    with Conversion(path, bench.folder / "out", input=NAMED, size="past=0..4,new=1..2") as conversion:
        assert conversion.cut(outputs=["y0"]).sizes.ranges["past"].max == 4
