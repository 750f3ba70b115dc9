"""An engine with several profiles, tied sizes and an empty cache: built for real, and run by the doubles."""

import json
import pickle

import numpy as np
import pytest
import tensorflow as tf

import trtprep
from trtprep.bundle.manifest import read_manifest

from tests.engine import decoder
from tests.engine.decoder import ANY, PROMPT, STEP, answers, feeds
from tests.machines import CUDA_LIBRARIES, doubled_gpu
from tests.support import assert_close, small_cnn, spec


@pytest.fixture
def gpu(monkeypatch):
    with doubled_gpu("bindings", monkeypatch) as device:
        yield device


@pytest.fixture
def built(tmp_path, command):
    def build(*flags, **keywords):
        decoder.write_bundle(tmp_path / "out", **keywords)
        code, _, said = command("build", tmp_path / "out", *flags)
        assert code == 0, said
        return tmp_path / "out"

    return build


def statuses(command, folder):
    checks = json.loads(command("verify", folder, "--json")[1])["checks"]
    return {check["name"]: check["status"] for check in checks}


def assert_right(outputs, given):
    for name, want in answers(**{name: np.asarray(array) for name, array in given.items()}).items():
        assert outputs[name].shape == want.shape
        assert_close(np.asarray(outputs[name]), want)


def test_tensorrt_rtx_builds_every_profile_and_is_then_up_to_date(built, command):
    folder = built(target="rtx")
    manifest = read_manifest(folder)
    assert manifest.built.profiles == manifest.profiles
    assert "up to date" in command("build", folder)[1]
    # What the first release reads is still one profile, which covers both.
    stored = json.loads((folder / "manifest.json").read_text())
    assert stored["format"] == 1
    assert stored["built"]["profiles"]["cache"] == {"min": [2, 1, 0, 4], "opt": [2, 1, 0, 4], "max": [2, 4, 31, 4]}

    with_both = (folder / "model.engine").stat().st_size
    assert "leave 1 of the bundle's 2 profiles" in command("build", folder, "--input", "tokens=-1x2..8x4")[1]
    assert (folder / "model.engine").stat().st_size < with_both
    assert "2 profiles" in command("build", folder)[1]


@pytest.mark.filterwarnings("ignore:the engine runs without a CUDA graph")
@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize(("cuda", "library"), [*((each, "classic") for each in CUDA_LIBRARIES), ("bindings", "rtx")])
def test_generating_switches_profile_once_and_starts_from_an_empty_cache(built, monkeypatch, cuda, library, on_gpu):
    with doubled_gpu(cuda, monkeypatch, [library]) as gpu:
        folder = built(target="rtx" if library == "rtx" else "trt10")
        gpu.profiles_run.clear()
        gpu.counts.clear()
        with trtprep.Engine(folder, gpu_outputs=on_gpu, cuda_graph=True) as engine:
            for _ in range(2):
                given = feeds(2, 5, 0)
                for past in (5, 6, 7):
                    outputs = engine(given)
                    assert_right(outputs, given)
                    given = feeds(2, 1, past) | {"cache": outputs["present"]}
        assert (gpu.profiles_run, gpu.counts["profile switches"]) == ([0, 1, 1] * 2, 3)


def test_graph_of_one_profile_is_not_replayed_in_another(gpu, built):
    with trtprep.Engine(built(), cuda_graph=True) as engine:
        for given in [feeds(1, 3, 0)] * 3 + [feeds(1, 1, 3)] * 3 + [feeds(1, 3, 0)] * 3:
            assert_right(engine(given), given)
    assert gpu.counts["captures"] == 3


def test_tightest_profile_is_taken_wherever_it_is_listed(gpu, built):
    with trtprep.Engine(built(profiles=(ANY, STEP, PROMPT))) as engine:
        gpu.profiles_run.clear()
        for sizes in [(1, 1, 4), (1, 4, 0), (1, 4, 4)]:
            engine(feeds(*sizes))
    assert gpu.profiles_run == [1, 2, 0]


def test_feeds_that_fit_no_profile_or_break_a_tie_are_named(gpu, built):
    with trtprep.Engine(built()) as engine:
        for given, message in [
            (feeds(1, 17, 0), r"'tokens' is 1x17x4, and the engine takes 1..1..4x1..8..16x4 or 1..1..4x1x4"),
            (feeds(1, 2, 3), r"(?s)profile 0 takes 'cache' as .*, not 2x1x3x4.*profile 1 takes 'tokens' as"),
            (
                feeds(1, 1, 3) | {"mask": np.ones((1, 3))},
                r"'mask' is 3.* = 4.*'tokens' \(new\) is 1.*'cache' \(past\) is 3",
            ),
            # TensorRT would broadcast this one.
            (feeds(2, 1, 3) | {"mask": np.ones((1, 4))}, r"'mask' is 1.*'tokens' \(batch\) is 2"),
        ]:
            with pytest.raises(trtprep.InputError, match=message):
                engine(given)
        assert_right(engine(feeds(1, 1, 3)), feeds(1, 1, 3))


def test_verify_finds_a_fault_that_only_one_profile_has(gpu, built, command, monkeypatch):
    folder = built()
    assert statuses(command, folder)["summary (profile 1)"] == "passed"
    monkeypatch.setenv("FAULT", "1.01")
    monkeypatch.setenv("FAULTY_PROFILE", "1")
    found = statuses(command, folder)
    assert (found["summary (profile 0)"], found["summary (profile 1)"]) == ("passed", "failed")
    code, _, said = command("build", folder, "--force")
    assert (code, "'summary (profile 1)'" in said) == (1, True)


def test_verify_runs_a_profile_that_a_tighter_one_hides_and_names_one_that_it_cannot_run(gpu, built, command):
    assert "summary (sample 0 in profile 1)" in statuses(command, built(profiles=(PROMPT, ANY)))
    found = statuses(command, built("--input", "tokens=-1x1..4x4"))
    assert (found["profile 0"], found["summary (profile 1)"]) == ("unverified", "passed")


def test_bench_times_each_profile_with_sizes_that_are_tied(gpu, built, command):
    folder = built()
    quick = ["--runs", "2", "--warm-up", "0"]
    first = json.loads(command("bench", folder, *quick, "--batch", "3", "--json")[1])
    (second,) = first["further_profiles"]
    assert first["shapes"] == {"tokens": [3, 8, 4], "cache": [2, 3, 0, 4], "mask": [3, 8]}
    assert (second["profile"], second["shapes"]["cache"], second["shapes"]["mask"]) == (1, [2, 3, 10, 4], [3, 11])
    assert (second["engine"]["rows_per_second"], second["cuda_graph"]["p50_ms"]) == (1500, 1.5)
    printed = command("bench", folder, *quick)[1]
    assert ("profile 0, 2 runs" in printed, "profile 1, 2 runs" in printed) == (True, True)
    assert "takes batches of 1..1..4" in command("bench", folder, "--batch", "5")[2]


def test_build_moves_the_batch_on_every_axis_that_has_it(gpu, built, command):
    folder = built("--batch", "2..6")
    assert command("build", folder, "--input", "mask=[batch,past+1]")[0] == 2
    profiles = pickle.loads((folder / "model.engine").read_bytes()[4:])["profiles"]
    assert [profile["cache"][2] for profile in profiles] == [[2, 6, 0, 4], [2, 6, 31, 4]]


def test_each_sample_is_allowed_its_own_error_at_conversion(gpu, built, command, monkeypatch):
    folder = built()
    content = json.loads((folder / "manifest.json").read_text())
    content |= {"precision": "fp16", "golden_errors": {"profile1/present": 0.2}}
    (folder / "manifest.json").write_text(json.dumps(content))
    monkeypatch.setenv("FAULT", "1.3")
    found = statuses(command, folder)
    assert (found["present (profile 0)"], found["present (profile 1)"]) == ("failed", "passed")


def test_int8_passes_in_a_profile_whose_generated_sample_is_unlike_the_calibration_data(gpu, bench):
    np.savez(bench.folder / "data.npz", x=np.random.default_rng(0).random((200, 4, 4, 3), "float32"))
    options = {"precision": "int8", "data": bench.folder / "data.npz", "profile": ["batch=1", "batch=32"]}
    checks = bench.built(small_cnn, options=options, x=spec(None, 4, 4, 3)).report.stage("build").checks
    assert {check.name: check.status for check in checks}["y0 (sample 0 in profile 1)"] == "passed"


def test_converted_decoder_runs_in_each_profile(gpu, bench):
    def step(tokens, cache, mask):
        present = tf.concat([cache, tf.stack([tokens, -tokens])], 2)
        return tf.reduce_sum(present * mask[..., None], 2), present, -cache

    options = {
        "input": ["tokens=[batch,new,4]", "cache=[2,batch,past,4]", "mask=[batch,past+new]"],
        "profile": ["past=0,new=1..8..16", "past=1..10..31,new=1"],
        "batch": "1..4",
    }
    specs = {"tokens": spec(None, None, 4), "cache": spec(2, None, None, 4), "mask": spec(None, None)}
    result = bench.built(step, options=options, **specs)
    assert read_manifest(result.folder).built.profiles == decoder.manifest().profiles
    assert gpu.profiles_run == [0, 1]
    with trtprep.Engine(result.folder) as engine:
        for given in (feeds(3, 16, 0), feeds(3, 1, 31)):
            assert_right(dict(zip(answers(**given), engine(given).values())), given)


@pytest.mark.parametrize(
    "damage",
    [{"ties": [{"axis": 7, "size": "n", "offset": 0}]}, {"ties": [{}]}, {"profiles": [{"min": [1]}]}, {"ties": 3}],
)
def test_damaged_profiles_and_ties_are_refused(tmp_path, damage):
    content = json.loads(decoder.manifest().to_json())
    content["inputs"][0] |= damage
    (tmp_path / "manifest.json").write_text(json.dumps(content))
    with pytest.raises(trtprep.InputError, match="is damaged"):
        read_manifest(tmp_path)
