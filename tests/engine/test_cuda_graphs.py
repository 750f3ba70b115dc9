"""Engine(cuda_graph=True), and bench's figures for graphs and GPU arrays, against the doubles."""

import functools
import json
import shutil
import threading

import numpy as np
import pytest
import tensorflow as tf

import trtprep
from trtprep.engine.cuda import open_gpu

from tests.doubles.other_library import OTHER_STREAM, OtherArray, values_of
from tests.machines import doubled_gpu
from tests.support import Workbench, assert_close, batch_of, spec, weights

pytestmark = pytest.mark.filterwarnings("error:the engine runs without a CUDA graph")
ROWS = weights(2, 3)
on_rtx = pytest.mark.parametrize("machine", ["bindings rtx", "pycuda rtx"])
on_both = pytest.mark.parametrize("machine", ["bindings classic", "bindings rtx"])


def halved_until_small(x):
    return tf.while_loop(lambda x: tf.reduce_max(x) > 1, lambda x: [x / 2], [x])[0]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    bench = Workbench(tmp_path_factory.mktemp("bundles"))
    total = tf.Variable(np.zeros((2, 3), "float32"))
    summing = bench.saved_model(lambda x: total.assign_add(x) * 1, [total], x=spec(2, 3))
    models = {
        "double": bench.frozen(lambda x: x * 2, x=batch_of(3)),
        "minus": bench.frozen(lambda x, y: x - y, x=batch_of(3), y=batch_of(3)),
        "positives": bench.frozen(lambda x: tf.boolean_mask(x, x > 0), x=batch_of(3)),
        "loop": bench.frozen(halved_until_small, x=batch_of(3)),
    }

    @functools.cache
    def folder_of(name, target):
        if name == "state":
            return bench.convert(summing, state="io", target=target).folder
        return bench.convert(models[name], target=target).folder

    return folder_of


@pytest.fixture
def machine():
    """The doubles to use, of CUDA and of TensorRT."""
    return "bindings classic"


@pytest.fixture
def gpu(machine, monkeypatch):
    cuda, tensorrt = machine.split()
    with doubled_gpu(cuda, monkeypatch, libraries=[tensorrt]) as device:
        yield device


@pytest.fixture
def bundle(exported, machine, gpu, command, tmp_path):
    def built(name="double"):
        folder = shutil.copytree(exported(name, "rtx" if "rtx" in machine else "trt11"), tmp_path / name)
        code, _, said = command("build", folder)
        assert code == 0, said
        gpu.counts.clear()
        return folder

    return built


@on_both
def test_no_graph_is_used_unless_asked_for(bundle, gpu):
    with trtprep.Engine(bundle()) as engine:
        for _ in range(3):
            engine(x=ROWS)
    assert (gpu.counts["enqueues"], gpu.counts["captures"], gpu.counts["replays"]) == (3, 0, 0)


def test_one_graph_serves_new_values_from_any_address(bundle, gpu):
    with trtprep.Engine(bundle(), cuda_graph=True) as engine:
        outputs = []
        for step in range(6):
            on_gpu = OtherArray(gpu, ROWS + step, written_on=OTHER_STREAM, version=3, stream=OTHER_STREAM)
            outputs.append(engine(x=on_gpu if step % 2 else ROWS + step)["y0"])
    assert_close(list(map(np.asarray, outputs)), [(ROWS + step) * 2 for step in range(6)])
    assert (gpu.counts["enqueues"], gpu.counts["captures"], gpu.counts["replays"]) == (2, 1, 5)
    assert not gpu.graphs


def test_new_shapes_get_a_new_graph_and_passing_ones_get_none(bundle, gpu):
    with trtprep.Engine(bundle(), cuda_graph=True) as engine:
        for step, batch in enumerate([2, 2, 2, 8, 8, 2, 2, 1, 2, 1, 2]):  # 8 also moves the output's buffer
            rows = weights(batch, 3, seed=step)
            assert_close(engine(x=rows)["y0"], rows * 2)
            assert len(gpu.graphs) <= 1
    assert (gpu.counts["captures"], gpu.counts["replays"]) == (3, 4)


@pytest.mark.parametrize(("knows_ties", "captures"), [(True, 1), (False, 2)])
def test_a_refused_call_leaves_no_stale_graph(bundle, gpu, knows_ties, captures):
    """A broken tie is refused before the context is touched. Without ties, only TensorRT finds it, afterwards."""
    folder = bundle("minus")
    if not knows_ties:
        content = json.loads((folder / "manifest.json").read_text())
        for tensor in content["inputs"]:
            del tensor["ties"]
        (folder / "manifest.json").write_text(json.dumps(content))
    with trtprep.Engine(folder, cuda_graph=True) as engine:
        for _ in range(2):
            for step in range(3):
                assert_close(engine(x=ROWS * step, y=ROWS)["y0"], ROWS * (step - 1))
            for _ in range(2):
                with pytest.raises(trtprep.InputError, match="don't fit each other"):
                    engine(x=weights(3, 3), y=ROWS)
    assert gpu.counts["captures"] == captures


@on_both
def test_state_moves_on_once_for_each_call(bundle, gpu):
    with trtprep.Engine(bundle("state"), cuda_graph=True) as engine:
        for _ in range(2):
            totals = [values_of(gpu, engine(x=OtherArray(gpu, ROWS))["output_0"]) for _ in range(4)]
            assert_close(totals, [ROWS * calls for calls in (1, 2, 3, 4)])
            engine.reset()
    assert gpu.counts["replays"] == 7


@on_both
@pytest.mark.parametrize(
    ("name", "reason", "want"),
    [("positives", "length of 'y0' depends on the data", [4, 2]), ("loop", "could not be captured", [[1, -1, 0.5]])],
)
def test_an_engine_that_cannot_be_captured_warns_once_and_runs(bundle, gpu, name, reason, want):
    with trtprep.Engine(bundle(name), cuda_graph=True) as engine, pytest.warns(RuntimeWarning, match=reason) as caught:
        outputs = [engine(x=[[4, -4, 2]])["y0"].tolist() for _ in range(4)]
    assert outputs == [want] * 4
    assert [warning.filename for warning in caught] == [__file__]
    assert gpu.counts["captures"] <= 1
    assert (gpu.counts["replays"], gpu.graphs, gpu.last_error) == (0, [], 0)


@pytest.mark.parametrize(("machine", "remedy"), [("pycuda classic", "install cuda-bindings"), ("bindings rtx", "1.2")])
def test_a_library_without_graphs_warns_on_loading(bundle, gpu, monkeypatch, machine, remedy):
    folder = bundle()
    if "rtx" in machine:
        monkeypatch.setattr("tensorrt_rtx.__version__", "1.1.0")
    with pytest.warns(RuntimeWarning, match=remedy):
        engine = trtprep.Engine(folder, cuda_graph=True)
    with engine:
        assert_close([engine(x=ROWS)["y0"] for _ in range(3)], [ROWS * 2] * 3)
    assert gpu.counts["replays"] == 0


@on_rtx
def test_tensorrt_rtx_captures_by_itself(bundle, gpu):
    with trtprep.Engine(bundle(), cuda_graph=True) as engine:
        for step, batch in enumerate([2, 2, 2, 8, 8]):
            rows = weights(batch, 3, seed=step)
            assert_close(engine(x=rows)["y0"], rows * 2)
    assert (gpu.counts["captures"], gpu.counts["replays"], gpu.strategy) == (0, 3, "LAZY")


def test_an_interrupt_ends_the_capture(bundle, gpu, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    with trtprep.Engine(bundle(), cuda_graph=True) as engine:
        engine(x=ROWS)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr("engine_double.IExecutionContext._capture", interrupt)
            engine(x=ROWS)
        assert (gpu.capture, gpu.graphs) == (None, [])
        assert_close(engine(x=ROWS + 1)["y0"], (ROWS + 1) * 2)
    assert gpu.counts["replays"] == 1


def test_another_engine_does_not_wait_for_the_whole_gpu_during_a_capture(gpu):
    capturing, other = open_gpu(), open_gpu()
    thread = threading.Thread(target=other.synchronise_device)
    waits_meanwhile = []

    def work():
        thread.start()
        thread.join(0.2)
        waits_meanwhile.append(gpu.counts["device waits"])
        return True

    capturing.capture(work)
    thread.join()
    assert (waits_meanwhile, gpu.counts["device waits"]) == ([0], 1)


@on_both
def test_bench_times_gpu_arrays_and_graphs(bundle, command):
    arguments = ("bench", bundle(), "--runs", "3", "--warm-up", "0")
    result = json.loads(command(*arguments, "--json")[1])
    # The double charges 2 ms for a launch, 1.5 for a replay, 0.25 for a copy to or from the host, and 0.125 for others.
    assert {key: value["p99_ms"] for key, value in result.items() if isinstance(value, dict) and key != "shapes"} == {
        "engine": 2,
        "with_copies": 2.5,
        "with_gpu_arrays": 2.25,
        "cuda_graph": 1.5,
        "cuda_graph_with_gpu_arrays": 1.75,
    }
    assert result["why_no_cuda_graph"] is None
    table = " ".join(command(*arguments)[1].split())
    for row in ("with GPU arrays 2.250", "CUDA graph alone 1.500", "CUDA graph with GPU arrays 1.750"):
        assert row in table


@pytest.mark.parametrize(
    ("machine", "name", "reason"),
    [
        ("bindings classic", "loop", "could not be captured"),
        ("bindings classic", "positives", "depends on the data"),
        ("bindings rtx", "loop", "could not be captured"),
        ("pycuda classic", "double", "pycuda has no CUDA graphs"),
    ],
)
def test_bench_says_why_it_timed_no_graph(bundle, command, name, reason):
    arguments = ("bench", bundle(name), "--runs", "2", "--warm-up", "0")
    result = json.loads(command(*arguments, "--json")[1])
    assert (result["cuda_graph"], result["cuda_graph_with_gpu_arrays"]) == (None, None)
    assert reason in result["why_no_cuda_graph"]
    assert result["with_gpu_arrays"]["p50_ms"] > result["engine"]["p50_ms"]
    code, printed, _ = command(*arguments)
    assert (code, reason in printed, "CUDA graph alone" in printed) == (0, True, False)


def test_bench_keeps_its_other_figures_if_the_graph_fails(bundle, command, gpu, monkeypatch):
    folder = bundle()
    from cuda.bindings import runtime

    monkeypatch.setattr(runtime, "cudaGraphLaunch", lambda *arguments: (runtime.cudaError_t.cudaErrorNotReady,))
    result = json.loads(command("bench", folder, "--runs", "2", "--warm-up", "0", "--json")[1])
    assert (result["engine"]["p50_ms"], result["cuda_graph"]) == (2, None)
    assert result["why_no_cuda_graph"] == "cudaGraphLaunch failed with cudaErrorNotReady"
    assert (gpu.blocks, gpu.graphs) == ({}, [])
