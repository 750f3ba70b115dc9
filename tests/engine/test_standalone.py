"""A bundle's run.py, as a class and as a command, against the doubles and under JetPack 4's Python."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import trtprep
from trtprep.bundle.manifest import read_manifest
from trtprep.engine import standalone

from tests.engine import decoder
from tests.handoff.devices import Golden, build_sh
from tests.handoff.test_checker import detections, in_order
from tests.machines import CUDA_LIBRARIES, DOUBLES, doubled_gpu, load_module, python_3_6
from tests.support import TESTS, Workbench, assert_close, batch_of, data_for, small_cnn, spec, weights

FRAMES = batch_of(4, 4, 3, dtype="uint8")
QUICKLY = ["--runs", "3", "--warm-up", "0"]


def of_frames(image):
    return small_cnn(tf.cast(image, "float32") / 255)


@pytest.fixture(scope="module")
def built_on_a_nano(tmp_path_factory):
    bench = Workbench(tmp_path_factory.mktemp("nano"))
    folder = bench.exported(of_frames, options={"target": "jetpack4"}, image=FRAMES).folder
    assert build_sh(folder, "8.2").returncode == 0
    return folder


@pytest.fixture
def nano(built_on_a_nano, tmp_path):
    return shutil.copytree(built_on_a_nano, tmp_path / "nano")


@pytest.fixture(params=CUDA_LIBRARIES)
def gpu(request, monkeypatch):
    with doubled_gpu(request.param, monkeypatch) as device:
        yield device


@pytest.fixture(params=CUDA_LIBRARIES)
def old_gpu(request, monkeypatch):
    with doubled_gpu(request.param, monkeypatch, ["classic_8_2"]) as device:
        yield device


def runner_of(folder):
    return load_module(folder / "run.py")


def edit_manifest(folder, **changes):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def decoder_for_8_2(folder):
    """8.2's trtexec takes one profile, so this writes the stand-in's engine with two."""
    decoder.write_bundle(folder, "jetpack4")
    corners = ("min", "opt", "max")
    profiles = [{corner: each.shapes(corner) for corner in corners} for each in read_manifest(folder).profiles]
    (folder / "model.engine").write_text(json.dumps({"onnx_path": str(folder / "model.onnx"), "profiles": profiles}))
    return folder


def in_python(python, folder, *arguments, cuda=DOUBLES / "pycuda", **variables):
    """Run Python in the bundle, where there is neither trtprep nor a locale."""
    folders = os.pathsep.join(map(str, [cuda, DOUBLES, DOUBLES / "classic_8_2"]))
    environment = {"PYTHONPATH": folders, "BRIDGE_PYTHON": sys.executable, "LC_ALL": "C", **variables}
    return subprocess.run([python, "-B", *arguments], cwd=folder, env=environment, capture_output=True, text=True)


def test_it_is_the_packages_own_module_and_needs_only_numpy(nano):
    source = (nano / "run.py").read_bytes().decode("ascii")
    assert source == Path(standalone.__file__).read_bytes().decode()
    nodes = list(ast.walk(ast.parse(source, feature_version=(3, 6))))
    imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert imported - sys.stdlib_module_names == {"numpy"}
    assert not imported & {"__future__", "dataclasses"}


def test_python_3_6_imports_it(nano):
    without_numpy = "import sys, unittest.mock; sys.modules['numpy'] = unittest.mock.MagicMock(ndarray=list); "
    done = in_python(python_3_6(), nano, "-c", without_numpy + "from run import Engine")
    assert (done.returncode, done.stderr) == (0, "")


@pytest.fixture
def old_python(tmp_path):
    python = os.environ.get("OLD_PYTHON") or python_3_6()
    if in_python(python, tmp_path, "-c", "import numpy").returncode:
        pytest.skip("this needs a Python 3.6 that has NumPy, which OLD_PYTHON may name")
    return python


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_old_numpy_judges_by_each_rule(old_python, tmp_path, precision):
    lists = detections([0.9, 0.7, 0.7, 0])
    others = {"y": weights(3, 4), "ids": np.arange(5), "flag": np.array(True), "loss": np.array(0.5, "float16")}
    golden = Golden(tmp_path, lists | others, precision, detections=list(lists)).folder
    np.savez(golden / "got.npz", **in_order(lists, [0, 2, 1, 3]), **others | {"ids": np.arange(5)[::-1]})
    shutil.copy(standalone.__file__, golden / "run.py")
    code = """import numpy, run
got, want, limits = (dict(numpy.load(name + '.npz')) for name in ('got', 'golden', 'tolerances'))
verdicts = run.compare(got, run.under('out/', want), run.under('0/', limits))
print([name for name, (status, _) in verdicts.items() if status != 'passed'])"""
    done = in_python(old_python, golden, "-c", code)
    assert (done.stdout, done.stderr) == ("['ids']\n", "")


@pytest.mark.parametrize("cuda", CUDA_LIBRARIES)
def test_python_3_6_runs_it(old_python, nano, tmp_path, cuda):
    python, cuda = old_python, DOUBLES / cuda
    for folder in (nano, decoder_for_8_2(tmp_path / "decoder")):
        done = in_python(python, folder, "run.py", *QUICKLY, cuda=cuda)
        assert (done.returncode, done.stderr, "passed" in done.stdout) == (0, "", True), done.stderr
        assert in_python(python, folder, "run.py", cuda=cuda, FAULT="1.01").returncode == 1
    call = "import numpy, run; print(run.Engine()(image=numpy.full((1, 4, 4, 3), 200, 'uint8'))['y0'].tolist())"
    printed = in_python(python, nano, "-c", call, cuda=cuda).stdout
    assert_close(np.float32(json.loads(printed)), of_frames(np.full((1, 4, 4, 3), 200, "uint8")))


def test_cuda_python_11_serves_too(nano, tmp_path):
    (tmp_path / "cuda").mkdir()
    (tmp_path / "cuda" / "__init__.py").touch()
    shutil.copy(DOUBLES / "bindings" / "cuda" / "bindings" / "runtime.py", tmp_path / "cuda" / "cudart.py")
    done = in_python(sys.executable, nano, "run.py", *QUICKLY, cuda=tmp_path)
    assert (done.returncode, done.stderr, "passed" in done.stdout) == (0, "", True), done.stderr


@pytest.mark.parametrize("of_trtprep", [False, True])
def test_uint8_frame_feeds_8_2s_int32_input(nano, old_gpu, of_trtprep):
    with (trtprep if of_trtprep else runner_of(nano)).Engine(nano) as engine:
        assert [(each.name, each.dtype) for each in engine.inputs] == [("image", "int32")]
        first = engine(image=data_for(FRAMES, 8))
        kept = old_gpu.allocations
        for batch in (1, 5, 8):
            frames = data_for(FRAMES, batch)[..., ::-1]
            assert_close(engine({"image": frames})["y0"], of_frames(frames))
        assert old_gpu.allocations == kept
    assert_close(first["y0"], of_frames(data_for(FRAMES, 8)))
    assert not old_gpu.blocks


def generate(engine):
    given = decoder.feeds(2, 5, 0)
    for past in (5, 6, 7):
        outputs = engine(given)
        for name, want in decoder.answers(**given).items():
            assert outputs[name].shape == want.shape
            assert_close(outputs[name], want)
        given = decoder.feeds(2, 1, past) | {"cache": outputs["present"]}


def test_each_of_8_2s_profiles_has_its_own_bindings(tmp_path, old_gpu):
    folder = decoder_for_8_2(tmp_path / "out")
    with runner_of(folder).Engine() as engine:
        generate(engine)
        generate(engine)
    assert (old_gpu.profiles_run, old_gpu.counts["profile switches"]) == ([0, 1, 1] * 2, 3)


@pytest.mark.parametrize(("library", "target"), [("classic", "trt10"), ("rtx", "rtx")])
def test_tightest_profile_runs_and_each_is_checked(tmp_path, command, monkeypatch, library, target):
    folder = tmp_path / "out"
    with doubled_gpu("bindings", monkeypatch, [library]) as gpu:
        decoder.write_bundle(folder, target, (decoder.ANY, decoder.STEP, decoder.PROMPT))
        assert command("build", folder)[0] == 0
        run = runner_of(folder)
        gpu.profiles_run.clear()
        with run.Engine(folder) as engine:
            generate(engine)
        assert gpu.profiles_run == [2, 1, 1]
        assert run.main(QUICKLY) is None
        monkeypatch.setenv("FAULT", "1.01")
        monkeypatch.setenv("FAULTY_PROFILE", "1")
        assert "other answers" in run.main(["--runs", "0"])


def test_bad_feeds_are_refused_clearly(tmp_path, old_gpu):
    folder = decoder_for_8_2(tmp_path / "out")
    run, good = runner_of(folder), decoder.feeds(2, 1, 3)
    with run.Engine() as engine:
        for feeds, message in [
            (decoder.feeds(1, 17, 0), r"takes \('tokens' is 1..4x1..16x4, .* or .* got \('tokens' is 1x17x4"),
            (good | {"tokens": good["tokens"][0]}, "batch axis"),
            (good | {"mask": np.ones((1, 4))}, "don't fit each other"),  # TensorRT would broadcast this one
            (good | {"mask": np.ones((2, 3))}, "don't fit each other"),
            (good | {"mask": "text"}, "don't fit its type"),
            (good | {"other": 1}, "takes the inputs .* got .*other"),
            ({"tokens": good["tokens"]}, "takes the inputs .*mask"),
        ]:
            with pytest.raises(run.EngineError, match=message):
                engine(feeds)
        for tensor in engine.manifest["inputs"]:
            tensor["ties"] = []
        with pytest.raises(run.EngineError, match="dimensions not compatible"):
            engine(good | {"mask": np.ones((2, 3))})
        generate(engine)
    with pytest.raises(run.EngineError, match="closed"):
        engine(good)


def test_ties_are_judged_as_the_package_words_them():
    manifest, random = decoder.manifest(), np.random.default_rng(0)
    manifest.inputs[0].ties += [{"axis": 2, "size": "new", "offset": 1}, {"axis": 2, "size": "new", "offset": 0}]
    stored, verdicts = json.loads(manifest.to_json())["inputs"], set()
    for _ in range(2000):
        shapes = {each.name: tuple(random.integers(1, 4, len(each.shape)).tolist()) for each in manifest.inputs}
        verdicts.add((standalone.ties_hold(stored, shapes), manifest.ties.broken_tie(shapes) is None))
    assert verdicts == {(True, True), (False, False)}


def test_outputs_have_any_length(bench, gpu):
    folder = bench.built(lambda x: tf.boolean_mask(x, x > 0), x=batch_of(2)).folder
    with runner_of(folder).Engine(folder) as engine:
        for rows, want in (([[1, -1]], [1]), ([[-1, -1]], []), ([[1, 2], [3, -4], [5, 6]], [1, 2, 3, 5, 6])):
            assert engine(x=rows)["y0"].tolist() == want
    assert runner_of(folder).main(QUICKLY) is None


@pytest.mark.parametrize("batch", ["1", "9..16"])
def test_engine_for_other_batches_is_still_checked(bench, command, monkeypatch, batch):
    with doubled_gpu("bindings", monkeypatch):
        folder = bench.exported(of_frames, image=FRAMES).folder
        assert command("build", folder, "--batch", batch)[0] == 0
        assert runner_of(folder).main(QUICKLY) is None
        monkeypatch.setenv("FAULT", "1.01")
        assert "other answers" in runner_of(folder).main(QUICKLY)


def test_constants_are_sent_once_and_state_is_carried(bench, gpu):
    total = tf.Variable(np.zeros((2, 3), "float32"))
    path = bench.saved_model(lambda x: total.assign_add(x + 1) * 1, [total], x=spec(2, 3))
    folder, zeros = bench.convert(path, "build", state="io").folder, np.zeros((2, 3), "float32")
    with runner_of(folder).Engine(folder) as engine:
        assert [tensor.name for tensor in engine.inputs] == ["x"]
        for output in engine(x=zeros).values():
            output[...] = 9  # the state is not among the user's arrays
        assert_close(engine(x=zeros)["output_0"], zeros + 2)
        engine.reset()
        assert_close(engine(x=zeros)["output_0"], zeros + 1)
    assert runner_of(folder).main(QUICKLY) is None

    # With no output to follow it, the state is a stored constant.
    inputs = json.loads((folder / "manifest.json").read_text())["inputs"]
    edit_manifest(folder, inputs=[each | {"next": None} for each in inputs])
    with runner_of(folder).Engine(folder) as engine:
        gpu.counts.clear()
        assert_close([engine(x=weights(2, 3))["output_0"] for _ in range(3)], [weights(2, 3) + 1] * 3)
        assert gpu.counts["uploads"] == 3 + 1
        assert_close(engine({"x": zeros, next(iter(engine.saved)): zeros + 5})["output_0"], zeros + 6)
        assert_close(engine(x=zeros)["output_0"], zeros + 1)


def test_plugins_and_the_dla_core_come_from_the_manifest(nano, old_gpu):
    run = runner_of(nano)
    edit_manifest(nano, settings={"dla": 1, "plugins": ["libm.so.6"]})
    run.Engine().close()
    assert sys.modules["tensorrt"].RUNTIMES[-1].DLA_core == 1
    edit_manifest(nano, settings={"plugins": ["/absent.so"]})
    assert "absent.so" in run.main([])


def test_clock_runs_until_the_gpu_is_done(nano, old_gpu, monkeypatch, capsys):
    run = runner_of(nano)
    monkeypatch.setattr(run, "time", type("Clock", (), {"perf_counter": lambda: old_gpu.clock / 1000}))
    assert run.main(["--runs", "5", "--warm-up", "0.009"]) is None
    # The double's clock charges 2 ms for a launch and 0.25 for a copy.
    assert re.findall(r"(\w+): +median ([\d.]+)", capsys.readouterr().out) == [("call", "2.500"), ("alone", "2.000")]
    assert old_gpu.launches == 1 + (1 + 4 + 5) + (1 + 5 + 5)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("manifest.json", None, "not a bundle"),
        ("manifest.json", '{"format": 2}', "a newer trtprep"),
        ("model.engine", None, "no model.engine yet"),
        ("model.engine", "from elsewhere", "not compatible with this version"),
        ("golden.npz", "cut", "golden.npz is missing or damaged"),
        ("tolerances.npz", None, "tolerances.npz is missing or damaged"),
    ],
)
def test_damaged_bundle_is_explained(nano, monkeypatch, name, content, message):
    (nano / name).unlink()
    if content:
        (nano / name).write_text(content)
    with doubled_gpu("pycuda", monkeypatch, ["classic_8_2"]):
        assert message in runner_of(nano).main([])


def test_what_was_not_checked_does_not_pass(nano, old_gpu, capsys):
    edit_manifest(nano, files={})
    assert "no answer was checked" in runner_of(nano).main(QUICKLY)
    assert re.match("not checked profile 0.*\ntimed", capsys.readouterr().out)


def test_without_a_gpu_it_says_so(nano):
    done = in_python(sys.executable, nano, "run.py", cuda=nano, CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, done.stderr.startswith("error: there is no usable GPU")) == (1, True), done.stderr


def test_the_manuals_snippet_runs(nano, old_gpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "run", runner_of(nano))
    page = (TESTS.parent / "docs" / "jetson.md").read_text()
    names = {"frame": data_for(FRAMES, 1)[0]}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    assert_close(names["outputs"]["y0"], of_frames(data_for(FRAMES, 1)))
