import contextlib
import errno
import hashlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import tensorflow as tf

import trtprep
from trtprep.cli.main import main
from trtprep.commands.steps import store
from trtprep.engine import child

from tests.support import batch_of, small_cnn, spec

ALWAYS = {"manifest.json", "golden.npz", "report.json", "report.html", "notes.txt"}
FOR_THE_DEVICE = {"build.sh", "inputs.bin", "run.py", "tolerances.npz"}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.fixture
def model(bench):
    return bench.frozen(small_cnn, x=batch_of(6, 6, 3))


@pytest.fixture
def other(bench):
    return bench.frozen(tf.sin, x=batch_of(3))


@pytest.fixture
def out(bench, model):
    """A folder with a bundle, and a file of the user's."""
    trtprep.convert(model, bench.folder / "out")
    (bench.folder / "out" / "notes.txt").write_text("mine")
    return bench.folder / "out"


def test_bundle_holds_an_engine_and_describes_itself(out):
    files = contents(out)
    assert set(files) == {"model.onnx", "model.engine", *FOR_THE_DEVICE, *ALWAYS}
    assert files["model.engine"][:4] in (b"ftrt", b"vtrt")
    manifest, report = json.loads(files["manifest.json"]), json.loads(files["report.json"])
    hashed = ("model.onnx", "golden.npz", "model.engine", *FOR_THE_DEVICE)
    assert manifest["files"] == {name: hashlib.sha256(files[name]).hexdigest() for name in hashed}
    assert manifest["inputs"][0]["profile"] == {"min": [1, 6, 6, 3], "opt": [1, 6, 6, 3], "max": [8, 6, 6, 3]}
    assert (manifest["format"], report["format"], report["status"]) == (1, 1, "unverified")
    assert [stage["status"] for stage in report["stages"]] == ["passed", "passed", "passed", "unverified"]
    assert all({"name", "status", "seconds", "changes", "checks"} <= set(stage) for stage in report["stages"])


@pytest.mark.parametrize(("until", "made"), [("export", "model.onnx"), ("rewrite", "model.pb")])
def test_new_model_leaves_no_stale_engine(out, other, until, made):
    trtprep.convert(other, out, until=until)
    assert {path.name for path in out.iterdir()} - FOR_THE_DEVICE == {made, *ALWAYS}


def test_failed_run_leaves_the_bundle_and_reports_beside_it(bench, out, other):
    before = contents(out)
    with pytest.raises(trtprep.ConversionError):
        trtprep.convert(bench.frozen(tf.math.special.dawsn, x=spec(3)), out)
    after = contents(out)
    assert "Dawsn" in json.loads(after.pop("report.failed.json"))["error"]["cause"]
    assert b"Failed at" in after.pop("report.failed.html")
    assert after == before
    trtprep.convert(other, out, until="export")
    assert "report.failed.json" not in contents(out)


def test_bad_input_makes_no_folder(bench, model):
    with pytest.raises(trtprep.InputError):
        trtprep.convert(model, bench.folder / "new" / "out", output="nothing")
    assert not (bench.folder / "new").exists()


@pytest.mark.parametrize("moves", [0, 2, 5, 9])
def test_interruption_while_files_move_restores_the_bundle(out, other, monkeypatch, moves):
    before = contents(out)
    rename = Path.rename
    calls = []

    def interrupted(start, end):
        rename(start, end)
        calls.append(start)
        if len(calls) == moves + 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        trtprep.convert(other, out)
    assert contents(out) == before


def test_full_disk_is_explained(out, other, monkeypatch):
    def full(model, path):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = contents(out)
    monkeypatch.setattr(store, "write_graph_def", full)
    with pytest.raises(trtprep.ConversionError, match="No space left"):
        trtprep.convert(other, out, until="rewrite")
    assert before.items() <= contents(out).items()
    assert not (out / "model.pb").exists()


@pytest.mark.parametrize("name", ["model.onnx", "model.engine", "report.json", "manifest.json", "golden.npz"])
def test_someone_elses_file_is_never_replaced(bench, model, name):
    (bench.folder / name).write_text("{}")
    before = contents(bench.folder)
    with pytest.raises(trtprep.InputError, match=name):
        trtprep.convert(model, bench.folder, until="export")
    assert contents(bench.folder) == before


def test_our_file_is_the_users_once_they_edit_it(out, other):
    (out / "model.onnx").write_text("edited")
    with pytest.raises(trtprep.InputError, match=r"model\.onnx"):
        trtprep.convert(other, out)
    assert (out / "model.onnx").read_text() == "edited"


@pytest.mark.parametrize("kind", ["own", "edited", "link"])
def test_users_run_py_is_left_and_the_conversion_goes_on(bench, out, other, command, kind):
    folder = out if kind == "edited" else bench.folder
    if kind == "link":
        (folder / "run.py").symlink_to(out / "run.py")
    with (folder / "run.py").open("a") as file:
        file.write("# mine\n")
    mine = (folder / "run.py").read_bytes()
    assert kind != "edited" or command("build", folder, "--force")[0] == 0
    for _ in range(2):
        report = trtprep.convert(other, folder, until="export")
        assert "run.py is yours" in report.to_json()
        assert "run.py" not in [*report.files, *json.loads((folder / "manifest.json").read_text())["files"]]
    trtprep.convert(other, folder, until="freeze")
    assert (folder / "run.py").read_bytes() == mine


def test_run_py_of_an_earlier_release_is_updated(out, other):
    newest, manifest = (out / "run.py").read_bytes(), json.loads((out / "manifest.json").read_text())
    (out / "run.py").write_bytes(b"older")
    manifest["files"]["run.py"] = hashlib.sha256(b"older").hexdigest()
    (out / "manifest.json").write_text(json.dumps(manifest))
    trtprep.convert(other, out, until="export")
    assert (out / "run.py").read_bytes() == newest


def test_source_in_the_output_folder_is_safe(bench, model):
    source = model.rename(bench.folder / "model.pb")
    original = source.read_bytes()
    with pytest.raises(trtprep.InputError, match=r"model\.pb"):
        trtprep.convert(source, bench.folder, until="rewrite")
    for _ in range(2):
        trtprep.convert(source, bench.folder, until="export")
    assert source.read_bytes() == original


def test_our_own_frozen_graph_is_not_deleted_when_it_is_the_source(bench, model):
    trtprep.convert(model, bench.folder / "out", until="rewrite")
    with pytest.raises(trtprep.InputError, match="this run reads"):
        trtprep.convert(bench.folder / "out" / "model.pb", bench.folder / "out")


def test_second_run_into_one_folder_is_refused(bench, model):
    with trtprep.Conversion(model, bench.folder / "out", until="export") as first:
        first.export()
        with pytest.raises(trtprep.InputError, match="another run"):
            trtprep.convert(model, bench.folder / "out")
        assert "model.onnx" in first.save().files


def test_crash_of_the_builder_is_explained(bench, out, other, monkeypatch):
    crasher = bench.folder / "crasher.py"
    crasher.write_text("import os, signal\ninput()\nos.kill(os.getpid(), signal.SIGSEGV)")
    monkeypatch.setattr(child, "_CHILD", crasher)
    before = contents(out)
    with pytest.raises(trtprep.ConversionError, match=r"TensorRT crashed .*SIGSEGV"):
        trtprep.convert(other, out)
    assert before.items() <= contents(out).items()


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_killed_run_leaves_the_bundle(out, other, how):
    before = contents(out)
    command = [sys.executable, "-m", "trtprep", "convert", other, "-o", out]
    # A shell's background job inherits an ignored SIGINT.
    reset = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **reset) as process:
        while not list(out.glob(".*/model.onnx")):
            assert process.poll() is None
            time.sleep(0.002)
        process.send_signal(how)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == (-how if how == signal.SIGKILL else 130)
    assert contents(out) == before | ({".trtprep-lock": b""} if how == signal.SIGKILL else {})
    trtprep.convert(other, out, until="freeze")
    assert not list(out.glob(".*"))


@pytest.mark.parametrize("in_its_place", [ImportError("initialization failed"), trtprep.ConversionError("wrong"), None])
def test_interrupt_that_a_library_replaces_or_swallows_is_still_one(out, other, monkeypatch, capsys, in_its_place):
    def interrupted_library(*_):
        with contextlib.suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGTERM)
        if in_its_place:
            raise in_its_place

    before, command = contents(out), ["convert", str(other), "-o", str(out), "--until", "export"]
    with monkeypatch.context() as patch:
        patch.setattr(store, "_write_arrays", interrupted_library)
        assert main(command) == 130
    assert "interrupted" in capsys.readouterr().err
    assert contents(out) == before
    assert main(command) == 0
