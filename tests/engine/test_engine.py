"""build, verify, bench and Engine: with TensorRT-RTX where that is enough, and else against the doubles."""

import contextlib
import inspect
import json
import os
import pickle
import pty
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import trtprep
from trtprep.engine import machine
from trtprep.engine.cuda import gpu_name

from tests.engine import decoder
from tests.machines import BINDINGS, CUDA_LIBRARIES, DOUBLES, doubled_gpu, load_module
from tests.precision.support import in_int8, three_layers
from tests.support import TESTS, Workbench, assert_close, batch_of, data_for, small_cnn, spec, weights

IMAGES = batch_of(4, 4, 3)
has_gpu = gpu_name() is not None


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    bench = Workbench(tmp_path_factory.mktemp("bundles"))
    overflowing = lambda x: tf.sqrt(tf.square(small_cnn(x) * 900))  # noqa: E731
    return {
        "plain": bench.exported(small_cnn, x=IMAGES).folder,
        "half": bench.exported(overflowing, options={"target": "trt8", "precision": "fp16"}, x=IMAGES).folder,
        "int8": in_int8(bench, three_layers, target="trt8").folder,
        "varying": bench.exported(
            lambda x: tf.boolean_mask(x, x > 0), options={"target": "trt8"}, x=batch_of(5)
        ).folder,
    }


@pytest.fixture
def bundle(exported, tmp_path):
    return lambda kind="plain": shutil.copytree(exported[kind], tmp_path / kind)


@pytest.fixture(params=CUDA_LIBRARIES)
def gpu(request, monkeypatch):
    with doubled_gpu(request.param, monkeypatch) as device:
        yield device


def plan(folder):
    return pickle.loads((folder / "model.engine").read_bytes()[4:])


def test_build_needs_no_conversion_stack_and_skips_what_is_unchanged(bundle):
    folder = bundle()
    absent = "tensorflow tf2onnx onnx onnxruntime keras google.protobuf"
    script = f"import sys, runpy; sys.modules.update(dict.fromkeys({absent.split()})); runpy.run_module('trtprep')"

    def build(*flags):
        return subprocess.run(
            [sys.executable, "-c", script, "build", folder, *flags], capture_output=True, text=True, check=True
        ).stdout

    assert "TensorRT-RTX" in build()
    assert (folder / "model.engine").read_bytes()[:4] in (b"ftrt", b"vtrt")
    assert "up to date" in build()
    for flags in (["--force"], ["--batch", "2..16"], ["--workspace", "64"], ["--compute-capability", "8.6,sm_89"]):
        assert "up to date" not in build(*flags)
    report = json.loads((folder / "report.json").read_text())
    assert [stage["status"] for stage in report["stages"]] == ["passed", "passed", "passed", "unverified"]


def test_terminal_gets_a_progress_bar(bundle):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "trtprep", "build", bundle()]
    shown = b""
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(theirs)
        with contextlib.suppress(OSError):  # how a terminal says that the other side is gone
            while block := os.read(ours, 4096):
                shown += block
    os.close(ours)
    assert process.returncode == 0, shown
    assert re.search("building the engine.*━", shown.decode())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--dla", "0"], "FP16 or INT8"),
        (["--compute-capability", "5.3"], "can't build for SM53"),
        (["--plugin", "absent.so"], "no file"),
        (["--plugin", __file__], "invalid ELF"),
        (["--workspace", "lots"], "not a size"),
        (["--input", "x=1x9x4x3"], "was converted for"),
        (["--input", "y=1"], "no input 'y'"),
        (["--timing-cache", "absent/cache"], "can't be a file"),
    ],
)
def test_bad_settings_change_nothing(bundle, command, flags, message):
    folder = bundle()
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    code, _, said = command("build", folder, *flags)
    assert (code, message in said) == (2, True), said
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before


def test_dla_is_refused_where_there_is_none(bundle, command, bench):
    assert "has 0 DLA cores" in command("build", bundle("half"), "--dla", "0")[2]
    with pytest.raises(trtprep.InputError, match=r"JetPack 7 .* has no DLA"):
        bench.built(tf.sin, options={"target": "jetpack7", "precision": "fp16", "dla": 0}, x=spec(2))


def test_build_for_a_dla_refuses_a_range(bundle, command):
    code, _, said = command("build", bundle("half"), "--dla", "0", "--batch", "1..4")
    assert (code, "a DLA takes one shape" in said) == (2, True), said


@pytest.mark.parametrize("name", ["model.onnx", "golden.npz", "manifest.json"])
def test_damaged_bundle_is_refused(bundle, command, name):
    folder = bundle()
    (folder / name).write_bytes((folder / name).read_bytes()[:-9])
    code, _, said = command("build", folder)
    assert (code, name in said, "again" in said) == (2, True, True)


def test_someone_elses_engine_is_not_replaced(bundle, command):
    folder = bundle()
    (folder / "model.engine").write_text("mine")
    assert command("build", folder)[0] == 2
    assert (folder / "model.engine").read_text() == "mine"


def test_bundle_of_the_first_release_builds_and_verifies(tmp_path, command):
    folder = shutil.copytree((TESTS / "released") / "format1", tmp_path / "old")
    stages = json.loads((folder / "report.json").read_text())["stages"]
    assert json.loads(command("build", folder, "--json")[1])["stages"][:3] == stages[:3]
    values = np.load(folder / "golden.npz")["out/output_0"].ravel().tolist()
    (tmp_path / "out.json").write_text(json.dumps([{"name": "output_0", "dimensions": "3x2", "values": values}]))
    assert command("verify", folder, "--outputs", tmp_path / "out.json")[0] == 0


@pytest.mark.skipif(has_gpu, reason="this machine has a GPU")
@pytest.mark.parametrize("name", ["verify", "bench"])
def test_without_a_gpu_nothing_passes(bundle, command, name):
    folder = bundle()
    command("build", folder)
    code, printed, said = command(name, folder)
    assert (code, printed, "no usable GPU" in said) == (1, "", True)


@pytest.mark.skipif(not has_gpu, reason="this needs a GPU")
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_on_a_real_gpu(bench, command, precision):
    result = bench.built(small_cnn, options={"precision": precision}, x=IMAGES)
    assert result.report.status == "passed"
    with trtprep.Engine(result.folder) as engine:
        for batch in (1, 8, 3):
            images = data_for(IMAGES, batch)
            assert_close(engine(x=images)["y0"], small_cnn(images), 1e-4 if precision == "fp32" else 2e-2)
    assert json.loads(command("bench", result.folder, "--json")[1])["engine"]["p50_ms"] > 0
    subprocess.run([sys.executable, result.folder / "run.py"], check=True)
    is_rtx = "TensorRT-RTX" in result.report.stage("build").summary
    assert (result.folder / "trtprep-runtime.cache").exists() == is_rtx


@pytest.mark.skipif(not has_gpu, reason="this needs a GPU")
@pytest.mark.parametrize("cuda_graph", [False, True])
def test_gpu_arrays_and_graphs_on_a_real_gpu(bench, cuda_graph):
    double = bench.built(lambda x: x * 2, x=IMAGES).folder
    network = bench.built(small_cnn, x=IMAGES).folder
    feeds = [data_for(IMAGES, batch) + step for step, batch in enumerate((2, 2, 2, 8, 8, 8, 2, 2, 2))]
    with (
        trtprep.Engine(double, gpu_outputs=True, cuda_graph=cuda_graph) as first,
        trtprep.Engine(network, cuda_graph=cuda_graph) as second,
    ):
        outputs = [second(x=first(x=images)["y0"])["y0"] for images in feeds]
    for images, output in zip(feeds, outputs):
        assert output.__cuda_array_interface__["shape"] == (len(images), 5)
        assert_close(np.asarray(output), small_cnn(images * 2), 1e-4)


def test_convert_finds_classic_tensorrt_and_verifies_by_itself(bench, gpu, monkeypatch):
    result = bench.built(small_cnn, x=IMAGES)
    assert (result.report.status, gpu.launches) == ("passed", 1)
    assert json.loads((result.folder / "manifest.json").read_text())["target"] == "trt11"
    assert bench.built(small_cnn, options={"target": "trt10"}, x=IMAGES).report.stage("build").status == "skipped"
    monkeypatch.setenv("FAULT", "1.01")
    with pytest.raises(trtprep.ConversionError, match="the engine gives other answers"):
        bench.built(small_cnn, x=IMAGES)


@pytest.mark.parametrize(
    ("version", "is_jetson", "target"),
    [
        ("8.2.1.9", True, "jetpack4"),
        ("8.5.2.2", True, "jetpack5"),
        ("8.6.2", True, "trt8"),
        ("10.3.0", True, "jetpack6"),
        ("10.16.2", True, "jetpack7"),
        ("10.16.1", False, "trt10"),
        ("8.5.3", False, "jetpack5"),
        ("11.4.1", True, "trt11"),
    ],
)
def test_auto_is_the_row_of_this_machines_version(monkeypatch, tmp_path, version, is_jetson, target):
    monkeypatch.setattr(machine, "_JETSON_MARK", tmp_path if is_jetson else tmp_path / "absent")
    assert machine.Installed("tensorrt", version).target.name == target


def test_engine_takes_any_batch_and_reuses_its_buffers(bench, gpu):
    with trtprep.Engine(bench.built(small_cnn, x=IMAGES).folder) as engine:
        first = engine(x=data_for(IMAGES, 8))
        kept = gpu.allocations
        for batch in (1, 5, 8):
            images = data_for(IMAGES, batch)[::-1].astype("float64")
            assert_close(engine({"x": images})["y0"], small_cnn(images.astype("float32")))
        assert gpu.allocations == kept
        assert_close(first["y0"], small_cnn(data_for(IMAGES, 8)))
    assert not gpu.blocks
    with pytest.raises(trtprep.InputError, match="closed"):
        engine(x=images)


def test_the_manuals_snippet_runs(tmp_path, monkeypatch, gpu):
    monkeypatch.chdir(tmp_path)
    trtprep.convert(tf.function(lambda image: small_cnn(image), input_signature=[batch_of(8, 8, 3)]), "out")
    names = {}
    page = (TESTS.parent / "docs" / "engines.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    assert names["outputs"]["output_0"].shape == (2, 5)


def test_engine_refuses_bad_feeds_clearly(bench, gpu):
    folder = bench.built(
        lambda x, ids: x + tf.cast(ids, "float32"), x=batch_of(2), ids=batch_of(2, dtype="int32")
    ).folder
    ones = np.ones((2, 2))
    with trtprep.Engine(folder) as engine:
        for feeds, message in [
            ({"x": np.ones((9, 2)), "ids": ones}, "'x' is 9x2, and the engine takes 1..1..8x2"),
            ({"x": np.ones(2), "ids": ones}, "Add the batch axis"),
            ({"x": ones}, "no feed for 'ids'"),
            ({"x": ones, "idz": ones}, "Did you mean 'ids'"),
            ({"x": ones, "ids": ones / 2}, "don't fit its type, int32"),
            ({"x": np.ones((3, 2)), "ids": ones}, "don't fit each other"),
        ]:
            with pytest.raises(trtprep.InputError, match=message):
                engine(feeds)
        assert engine(x=ones, ids=ones)["y0"].tolist() == [[2, 2], [2, 2]]


def test_engine_returns_outputs_of_any_length(bench, gpu):
    with trtprep.Engine(bench.built(lambda x: tf.boolean_mask(x, x > 0), x=batch_of(2)).folder) as engine:
        for rows, want in (([[1, -1]], [1]), ([[-1, -1]], []), ([[1, 2], [3, -4], [5, 6]], [1, 2, 3, 5, 6])):
            assert engine(x=rows)["y0"].tolist() == want


def test_engine_feeds_constants_and_carries_state(bench, gpu):
    total = tf.Variable(np.zeros((2, 3), "float32"))
    path = bench.saved_model(lambda x: total.assign_add(tf.add_n([x, weights(2, 3)])) * 1, [total], x=spec(2, 3))
    zeros = np.zeros((2, 3))
    with trtprep.Engine(bench.convert(path, "build", state="io").folder) as engine:
        assert [tensor.name for tensor in engine.inputs] == ["x"]
        assert_close([engine(x=zeros)["output_0"] for _ in range(2)], [weights(2, 3), 2 * weights(2, 3)])
        engine.reset()
        assert_close(engine(x=zeros)["output_0"], weights(2, 3))


def test_engine_of_another_machine_or_bundle_is_refused(bundle, command, gpu):
    half, varying = bundle("half"), bundle("varying")
    with pytest.raises(trtprep.InputError, match=r"no model\.engine yet"):
        trtprep.Engine(half)
    (half / "model.engine").write_bytes(b"ftrt from elsewhere")
    with pytest.raises(trtprep.ConversionError, match=r"(?s)not compatible.*trtprep build"):
        trtprep.Engine(half)
    command("build", varying)
    (varying / "model.engine").rename(half / "model.engine")
    manifest = json.loads((half / "manifest.json").read_text())
    manifest["outputs"][0]["name"] = "other"
    (half / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(trtprep.InputError, match="not this bundle's"):
        trtprep.Engine(half)


def test_verify_follows_a_changed_batch_and_bench_times_with_events(bundle, command, gpu):
    folder = bundle("half")
    assert "passed" in command("build", folder, "--batch", "4..6..9")[1]
    assert command("verify", folder)[0] == 0
    before = gpu.launches
    result = json.loads(command("bench", folder, "--runs", "5", "--warm-up", "0", "--json")[1])
    timings = 5 if result["cuda_graph"] else 3
    assert gpu.launches - before == timings * (1 + 5) + 2  # the last two try the capture
    # The double's clock charges 2 ms for a launch and 0.25 for a copy.
    assert (result["engine"]["p99_ms"], result["with_copies"]["p50_ms"]) == (2, 2.5)
    assert result["shapes"] == {"x": [6, 4, 4, 3]}
    assert result["engine"]["rows_per_second"] == 3000
    assert "with copies" in command("bench", folder, "--runs", "1", "--warm-up", "0", "--batch", "9")[1]
    assert command("bench", folder, "--batch", "10")[0] == 2


@pytest.fixture(params=["8.5", "8.6", "10.3", "10.16", "11"])
def classic(request, tmp_path):
    """Return a way to run trtprep where the double mirrors this version's real bindings."""
    real = BINDINGS / request.param
    if not real.is_dir() or not shutil.which("gcc"):
        pytest.skip(
            "this needs gcc, and the bindings that scripts/fetch_bindings.sh fetches (for 8.5, with Python 3.10)"
        )
    own_python = real / "python" / "bin" / "python"  # 8.5 has no bindings for a Python after 3.10
    python = own_python if own_python.exists() else sys.executable
    # The bindings import once empty libraries define the symbols that they link to.
    symbols = subprocess.check_output(["nm", "-D", "-u", real / "tensorrt_bindings" / "tensorrt.so"], text=True)
    names = re.findall(r"\bU (\w*(?:Infer|Onnx|Registry|[pP]arser)\w*)$", symbols, re.MULTILINE)
    source = "".join(f"void *{name}(void) {{ return 0; }}\n" for name in names)
    for library in ("nvinfer", "nvinfer_plugin", "nvonnxparser", "nvparsers"):
        path = tmp_path / f"lib{library}.so.{request.param.partition('.')[0]}"
        subprocess.run(["gcc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=source, text=True, check=True)
    folders = os.pathsep.join(map(str, [DOUBLES, DOUBLES / "classic", DOUBLES / "bindings", real, TESTS.parent]))
    environment = os.environ | {"PYTHONPATH": folders, "LD_LIBRARY_PATH": str(tmp_path), "DLA_CORES": "2"}

    def run(*arguments):
        done = subprocess.run([python, *map(str, arguments)], env=environment, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    run.version = request.param
    return run


def test_our_calls_fit_each_classic_versions_bindings(classic, bundle, tmp_path):
    def passes(*arguments):
        code, printed = classic("-m", "trtprep", *arguments, "-v")
        assert code == 0, printed
        return printed

    int8, is_8 = bundle("int8"), classic.version.startswith("8.")
    passes("build", int8)
    assert plan(int8)["flags"] == ({"INT8", "FP16"} if is_8 else set())

    half = bundle("half")
    cache = tmp_path / "cache"
    assert f"TensorRT {classic.version}" in passes("build", half, "--workspace", "1G", "--timing-cache", cache)
    built = plan(half)
    assert (built["workspace"], built["is_strong"]) == (1 << 30, not is_8)
    assert built["flags"] == ({"FP16", "OBEY_PRECISION_CONSTRAINTS"} if is_8 else set())
    printed = " ".join(passes("build", half, "--dla", "1", "--timing-cache", cache).split())
    assert "The batch is fixed at 1" in printed
    assert re.search(r"can't run 1 of the layers on the DLA, so they run on the GPU: 'Sqrt", printed)
    built = plan(half)
    assert built["profiles"] == [{"x": ([1, 4, 4, 3],) * 3}]
    assert (built["dla"], "GPU_FALLBACK" in built["flags"], cache.read_bytes()) == (1, True, b"cache++")
    assert ("Square" in built["pinned"]) == (classic.version != "11")
    assert "CUDA graph alone" in passes("bench", half, "--runs", "2", "--warm-up", "0")
    varying = bundle("varying")
    assert "passed" in passes("build", varying)
    for folder in (int8, half, varying):
        code, printed = classic(folder / "run.py", "--runs", "2", "--warm-up", "0")
        assert (code, "passed" in printed) == (0, True), printed
    cache.write_text("someone else's file")
    assert "no timing cache" in classic("-m", "trtprep", "build", half, "--timing-cache", cache)[1]
    assert cache.read_text() == "someone else's file"


def test_switching_profiles_fits_each_classic_versions_bindings(classic, tmp_path):
    decoder.write_bundle(tmp_path / "decoder", "jetpack5")
    code, printed = classic("-m", "trtprep", "build", tmp_path / "decoder", "--json")
    assert (code, "summary (profile 1)" in printed) == (0, True), printed


def test_the_double_turns_down_what_the_bindings_lack(classic):
    start = "import tensorrt as t; config = t.Builder(None).create_builder_config(); "
    assert classic("-c", start + "config.set_memory_pool_limit(t.MemoryPoolType.WORKSPACE, 1)")[0] == 0
    assert "TypeError" in classic("-c", start + "config.set_memory_pool_limit(t.BuilderFlag.TF32, 1)")[1]
    assert "TypeError" in classic("-c", start + "config.DLA_core = '0'")[1]
    assert "AttributeError" in classic("-c", start + "config.num_compute_capabilities = 1")[1]


def test_the_cuda_double_has_the_real_names_and_parameters(monkeypatch):
    from cuda.bindings import runtime

    monkeypatch.syspath_prepend(DOUBLES)
    double = load_module(DOUBLES / "bindings" / "cuda" / "bindings" / "runtime.py")
    functions = dict(inspect.getmembers(double, inspect.isfunction))
    assert len(functions) > 10
    for name, function in functions.items():
        assert list(inspect.signature(function).parameters) == list(
            inspect.signature(getattr(runtime, name)).parameters
        )
    for kind in (double.cudaError_t, double.cudaMemcpyKind, double.cudaMemoryType, double.cudaStreamCaptureMode):
        assert all(getattr(getattr(runtime, kind.__name__), member.name) == member for member in kind)
    for flag in ("cudaStreamNonBlocking", "cudaEventDisableTiming"):
        assert getattr(runtime, flag) == getattr(double, flag)
    assert set(vars(double.cudaPointerGetAttributes(0)[1])) <= set(dir(runtime.cudaPointerAttributes))
    assert set(vars(double.cudaGetDeviceProperties(0)[1])) <= set(dir(runtime.cudaDeviceProp))


def test_batch_may_move_unless_the_model_rounds_a_share_of_it(bench, command):
    def leading_share(axis):
        def model(x):
            count = tf.cast(tf.cast(tf.shape(x)[axis], tf.float64) * 0.7, tf.int32) + 1
            return tf.gather(x, tf.range(count), axis=axis)

        return bench.exported(model, options={"input": "x=1..8x4..20"}, x=spec(None, None)).folder

    code, printed, _ = command("build", leading_share(axis=1), "--batch", "1..100")
    assert code == 0
    assert "validated only for batches of 1 to 8" in " ".join(printed.split())
    folder = leading_share(axis=0)
    assert command("build", folder, "--batch", "2..4")[0] == 0
    code, _, error = command("build", folder, "--batch", "1..100")
    assert code == 2
    assert "Convert the model again with that --batch" in error
