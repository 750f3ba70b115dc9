"""scripts/hardware_check.py, on a few bundles: packed for real, and run by the stand-in trtexec and the doubles."""

import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.handoff.devices import write_program
from tests.machines import DOUBLES, python_3_6
from tests.support import TESTS

SCRIPT = TESTS.parent / "scripts" / "hardware_check.py"
STAND_IN = f'exec "{sys.executable}" "{DOUBLES}/trtexec.py" "$@"'
BUNDLES = ["loop_on_data_fp32", "ops_01_fp32", "ops_02_fp16"]


def hardware_check(*arguments, python=sys.executable, script=SCRIPT, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    return subprocess.run([python, script, *map(str, arguments)], env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hardware") / "pack"
    only = "^(loop_on_data|mask_of_any_length|PadV2|LeakyRelu)$"
    done = hardware_check("pack", "--target", "jetpack4", "-o", folder, "--only", only)
    assert done.returncode == 0, done.stderr
    return folder, done.stdout


@pytest.fixture
def pack(packed, tmp_path):
    return shutil.copytree(packed[0], tmp_path / "pack")


@pytest.fixture
def with_trtexec(pack, tmp_path):
    """Return a way to run the pack's own run.py. The stand-in trtexec runs the shell code `first` at each call."""

    def run(*arguments, first="", **variables):
        trtexec = tmp_path / "trtexec"
        trtexec.write_text(f"#!/bin/sh\n{first}\n{STAND_IN}\n")
        trtexec.chmod(0o755)
        return hardware_check(*arguments, script=pack / "run.py", TRTEXEC=trtexec, **({"VERSION": "8.2"} | variables))

    return run


def table(done):
    """Return each bundle's result, and what follows its time."""
    rows = re.findall(r"^(\w+) +(passed|WRONG|FAILED|not checked) +[\d.]+ *(.*)", done.stdout, re.MULTILINE)
    return {name: (result, detail) for name, result, detail in rows}


def results(done):
    return [result for result, _ in table(done).values()]


def test_pack_says_what_it_holds_and_what_it_leaves_out(packed):
    folder, printed = packed
    contents = json.loads((folder / "contents.json").read_text())
    assert list(contents["bundles"]) == BUNDLES
    assert {"Loop", "Pad", "LeakyRelu"} <= set(re.search(r"ONNX ops, in \d+ forms: (.*)", printed)[1].split())
    assert "left out: mask_of_any_length_fp32" in printed
    assert "LeakyRelu(float16)" in contents["bundles"]["ops_02_fp16"]["forms"]
    cases = contents["bundles"]["ops_01_fp32"]["cases"].values()
    assert {case.partition("(")[0] for case in cases} == {"PadV2", "LeakyRelu"}
    assert contents["forms_left_out"] == []


def test_jetpack_4s_python_runs_a_pack(with_trtexec, pack):
    python = python_3_6()
    before = set(pack.rglob("*"))
    done = with_trtexec("--jobs", "2", python=python, LC_ALL="C")
    assert (done.returncode, list(table(done)), set(results(done))) == (0, BUNDLES, {"passed"}), done.stderr
    assert set(pack.rglob("*")) - before == {pack / "logs", *(pack / "logs" / f"{name}.log" for name in BUNDLES)}
    assert "not a pack" in hardware_check("run", pack / "logs", python=python).stderr


def test_wrong_numbers_and_a_failed_build_show_in_the_table(with_trtexec, pack, tmp_path):
    golden = np.load(pack / "ops_01_fp32" / "golden.npz")
    key = next(key for key in golden if key.startswith("out/LeakyRelu"))
    np.savez(tmp_path / "wrong.npz", **{key.removeprefix("out/"): golden[key] * np.float32(1.01)})
    first = f"""case $PWD:$* in
      */ops_01_fp32:*) export ANSWERS={tmp_path}/wrong.npz ;;
      */ops_02_fp16:*--onnx*) echo '[12:00] [E] [TRT] no kernel for Pad' >&2; exit 1 ;;
    esac"""
    done = with_trtexec(first=first)
    assert (done.returncode, results(done)) == (1, ["passed", "WRONG", "FAILED"])
    assert key.removeprefix("out/") in table(done)["ops_01_fp32"][1]
    assert table(done)["ops_02_fp16"][1] == "[TRT] no kernel for Pad"
    assert re.search("^In none: .*LeakyRelu", done.stdout, re.MULTILINE)
    assert "no kernel for Pad" in (pack / "logs" / "ops_02_fp16.log").read_text()
    assert with_trtexec("--only", "ops_01", first=first).returncode == 1


@pytest.mark.parametrize(("variables", "code", "result"), [({}, 0, "passed"), ({"FAULT": 1.01}, 1, "WRONG")])
def test_runner_route_judges_by_each_bundles_run_py(with_trtexec, variables, code, result):
    folders = os.pathsep.join(map(str, [DOUBLES, DOUBLES / "classic_8_2", DOUBLES / "pycuda"]))
    done = with_trtexec("--with", "runner", "--only", "ops_01", PYTHONPATH=folders, **variables)
    assert (done.returncode, results(done)) == (code, [result]), done.stdout + done.stderr


def test_pack_tries_two_profiles_and_an_empty_cache(tmp_path):
    folder = tmp_path / "pack"
    assert hardware_check("pack", "--target", "jetpack6", "-o", folder, "--only", "^two_profiles$").returncode == 0
    assert np.load(folder / "two_profiles_fp32" / "golden.npz")["in/cache"].size == 0
    done = hardware_check("run", folder, TRTEXEC=write_program(tmp_path / "trtexec", STAND_IN), VERSION="10.3")
    assert (done.returncode, results(done)) == (0, ["passed", "passed"]), done.stdout
    assert "passed      attended (profile 1)" in (folder / "logs" / "two_profiles_fp16.log").read_text()


def test_bundles_are_built_at_the_same_time(with_trtexec, tmp_path):
    # Neither trtexec gets past this until the other has started.
    meet = f"mkdir -p {tmp_path}/met/${{PWD##*/}}; until [ $(ls {tmp_path}/met | wc -l) = 2 ]; do sleep 0.1; done"
    done = with_trtexec("--only", "ops", "--jobs", "2", "--timeout", "120", first=meet)
    assert (done.returncode, results(done)) == (0, ["passed", "passed"])


@pytest.mark.parametrize(
    ("flags", "settings", "code", "result", "detail"),
    [
        ([], {"SKIP_CHECK": 1}, 3, "not checked", "SKIP_CHECK"),
        ([], {"VERSION": "10.3"}, 1, "FAILED", "is TensorRT 10.3"),
        (["--timeout", "0.5"], {"first": "sleep 600"}, 1, "FAILED", "took over 0.5 seconds"),
    ],
)
def test_what_was_not_checked_does_not_pass(with_trtexec, flags, settings, code, result, detail):
    done = with_trtexec("--only", "loop", *flags, **settings)
    assert (done.returncode, results(done)) == (code, [result])
    assert detail in table(done)["loop_on_data_fp32"][1]


@pytest.mark.parametrize(
    ("doubles", "variables", "code", "result"),
    [
        (["classic", "bindings"], {}, 0, "passed"),
        (["classic", "bindings"], {"FAULT": 1.01}, 1, "WRONG"),
        (["bindings"], {"COMPUTE_CAPABILITY": "9.0"}, 1, "FAILED"),
        ([], {"CUDA_VISIBLE_DEVICES": ""}, 3, "not checked"),  # the real TensorRT-RTX builds it, and can't run it
    ],
)
def test_bindings_route_needs_no_tensorflow(pack, tmp_path, doubles, variables, code, result):
    (tmp_path / "tensorflow.py").write_text("raise ImportError('the device has none')")
    folders = os.pathsep.join(map(str, [tmp_path, TESTS.parent, DOUBLES, *(DOUBLES / name for name in doubles)]))
    done = hardware_check("run", pack, "--with", "bindings", "--only", "ops_01", PYTHONPATH=folders, **variables)
    assert (done.returncode, results(done)) == (code, [result]), done.stdout + done.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--only", "absent"], "no bundle's name"), (["--only", "("], "--only"), (["--jobs", "0"], "above 0")],
)
def test_bad_arguments_run_nothing(pack, flags, message):
    done = hardware_check("run", pack, *flags)
    assert (done.returncode, done.stdout, message in done.stderr) == (2, "", True)
