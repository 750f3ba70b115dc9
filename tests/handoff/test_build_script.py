"""Each target gets a build.sh that its trtexec takes and that keeps only a right engine."""

import json
import shutil
import subprocess

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf

import trtprep
from trtprep.bundle.arrays import Golden
from trtprep.bundle.folder import sha256
from trtprep.bundle.manifest import read_manifest
from trtprep.handoff import trtexec

from tests.handoff.devices import STAND_IN, SYSTEMS, build_sh, write_program
from tests.support import assert_close, batch_of, small_cnn, spec, weights

# The version of trtexec that the double plays for each target.
VERSIONS = {
    "jetpack4": "8.2",
    "jetpack5": "8.5",
    "trt8": "8.6",
    "jetpack6": "10.3",
    "jetpack7": "10.13",
    "trt10": "10.16",
    "trt11": "11.1",
}
RESULTS = ("model.engine", "outputs.json", "built.sha256")


def results_in(folder):
    return {name: (folder / name).read_bytes() for name in RESULTS}


def answering(folder, **arrays):
    """Return the variable that makes the stand-in give these outputs."""
    np.savez(folder.parent / "answers.npz", **arrays)
    return {"ANSWERS": folder.parent / "answers.npz"}


def two_inputs(image, scale):
    return small_cnn(tf.cast(image, "float32") / 255) * tf.cast(scale, "float32"), tf.argmax(image[:, 0, 0], 1)


TWO_INPUTS = {"image": batch_of(4, 4, 3, dtype="uint8"), "scale": spec(dtype="float64")}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("target", VERSIONS)
def test_build_sh_builds_and_its_outputs_verify(bench, command, target, precision):
    options = {"target": target, "precision": precision, "workspace": "2G", "plugin": "/opt/my plugin.so"}
    folder = bench.built(two_inputs, options=options, **TWO_INPUTS).folder
    done = build_sh(folder, VERSIONS[target])
    assert (done.returncode, done.stdout.count("\npassed ")) == (0, 2), done.stderr
    flags = json.loads((folder / "model.engine").read_text())
    assert flags.get("workspace", flags.get("memPoolSize")).endswith("2048")
    assert flags.get("plugins", flags.get("staticPlugins")) == "/opt/my plugin.so"
    assert ("fp16" in flags) == (precision == "fp16" and VERSIONS[target].startswith("8"))
    code, printed, _ = command("verify", folder, "--outputs", folder / "outputs.json")
    assert (code, printed.count("passed")) == (0, 2)
    assert not list(folder.glob(".build-*"))


@pytest.mark.parametrize(
    ("target", "taken", "refused"),
    [
        ("jetpack4", ["8.2"], {"8.0": "Install JetPack 4", "8.5": "--target jetpack5", "10.3": "--target jetpack6"}),
        ("jetpack6", ["10.3", "10.7"], {"8.6": "--target trt8", "10.1": "--target trt10", "11.4": "--target trt11"}),
        ("trt10", ["10.1", "10.16"], {"10.0": "Install TensorRT 10", "8.2": "--target jetpack4"}),
    ],
)
def test_trtexec_must_be_the_targets_version(bench, target, taken, refused):
    folder = bench.built(tf.sin, options={"target": target}, x=spec(3)).folder
    for (version, remedy), system in zip(refused.items(), SYSTEMS):
        done = build_sh(folder, version, system=system)
        assert done.returncode == 1
        assert f"is TensorRT {version}." in done.stderr and remedy in done.stderr
        assert not (folder / "model.engine").exists()
    for version in taken:
        done = build_sh(folder, version, system="busybox")
        assert (done.returncode, done.stderr) == (0, "")


def test_any_version_tries_another_trtexec_and_still_checks(bench):
    folder = bench.built(tf.sin, options={"target": "jetpack6"}, x=spec(3)).folder
    done = build_sh(folder, "10.1", ANY_VERSION="1")
    assert (done.returncode, "warning: the bundle is for" in done.stderr, "passed" in done.stdout) == (0, True, True)
    assert "Unknown option" in build_sh(folder, "8.2", ANY_VERSION="1").stderr
    broken = write_program(bench.folder / "broken", "echo 'libnvinfer.so.10: no such file' >&2; exit 127")
    assert "gave no version, but 'libnvinfer.so.10: no such file'" in build_sh(folder, "10.3", TRTEXEC=broken).stderr


def test_dla_and_nodes_kept_in_fp32_reach_trtexec(bench):
    options = {"target": "jetpack6", "precision": "fp16", "dla": 1}
    folder = bench.built(lambda x: tf.sqrt(tf.square(x @ weights(3, 3) * 900)), options=options, x=batch_of(3)).folder
    assert build_sh(folder, "10").returncode == 0
    flags = json.loads((folder / "model.engine").read_text())
    assert (flags["useDLACore"], flags["precisionConstraints"]) == ("1", "obey")
    assert {"fp16", "allowGPUFallback"} <= set(flags)
    assert "Square:fp32" in flags["layerPrecisions"]


@pytest.mark.parametrize("name", ["in:0", "a b", "$(touch hacked)`touch hacked`", 'q"\\\n;*', "é{x}", "it's", "a,b"])
def test_names_stay_text(bench, command, name):
    x = keras.Input((3,), name="x")
    folder = bench.folder / "out"
    with trtprep.Conversion(keras.Model(x, keras.layers.Dense(2)(x)), folder, target="trt10") as conversion:
        conversion.export()
        conversion.save()
    rename_input(folder, name)
    done = build_sh(folder, "10")
    assert not list(bench.folder.rglob("hacked"))
    if "'" in name or "," in name:
        assert (done.returncode, "trtexec can't take the name" in done.stderr) == (1, True)
    else:
        assert done.returncode == 0, done.stderr


def rename_input(folder, name):
    """TensorFlow's Python refuses such names, but a signature in a file may hold any."""
    model, manifest = onnx.load(folder / "model.onnx"), read_manifest(folder)
    manifest.inputs[0].name = model.graph.input[0].name = model.graph.node[0].input[0] = name
    onnx.save(model, folder / "model.onnx")
    feeds = {name: np.load(folder / "golden.npz")["in/x"]}
    (folder / "build.sh").write_text(
        trtexec.script(manifest, [Golden(0, feeds, {})], {"model.onnx": sha256(folder / "model.onnx")})
    )


@pytest.mark.parametrize("system", ["mawk", "busybox"])
def test_name_with_a_colon_reaches_trtexec_8_2(bench, system):
    x = keras.Input((3,), name="x")
    folder = bench.folder / "out"
    trtprep.convert(keras.Model(x, keras.layers.Dense(2)(x)), folder, target="jetpack4")
    rename_input(folder, "in:0")
    done = build_sh(folder, "8.2", system=system)
    assert done.returncode == 0, done.stderr
    # The stand-in keeps the quotes, as 8.2 does.
    script = folder / "build.sh"
    script.write_text(script.read_text().replace("--loadInputs=in:0:", "--loadInputs=\"'in:0':\""))
    assert "Cannot find input tensor" in build_sh(folder, "8.2", system=system).stderr


def test_stored_constants_varying_lengths_and_nan_travel(bench, command):
    def model(x):
        total = tf.add_n([x, weights(2, 3)])
        return tf.boolean_mask(total, total > 0), tf.math.log(tf.minimum(x, [-1, 0, 99]) + np.array([0, 0, 50]))

    folder = bench.built(model, options={"target": "trt10"}, x=spec(2, 3)).folder
    assert (folder / "constants.npz").exists()
    for version, by_script, by_verify in (("10.4", "passed", "passed"), ("10.3", "not checked", "unverified")):
        done = build_sh(folder, version)
        assert (done.returncode, f"{by_script:<11} y0" in done.stdout) == (0, True)
        assert "nan" in (folder / "outputs.json").read_text()
        code, printed, _ = command("verify", folder, "--outputs", folder / "outputs.json")
        assert (code, f"{by_verify:<11} y0" in printed) == (0, True)


@pytest.mark.parametrize(("target", "version"), [("jetpack4", "8.2"), ("jetpack5", "8.5"), ("trt10", "10.16")])
def test_uint8_and_bool_outputs_are_checked(bench, command, target, version):
    def model(x):
        return tf.cast(255 - tf.cast(x, "int32"), "uint8"), tf.cast(x, "int32") > 100

    folder = bench.built(model, options={"target": target}, x=batch_of(400, dtype="uint8")).folder
    done = build_sh(folder, version, system="busybox")
    assert (done.returncode, done.stdout.count("\npassed ")) == (0, 2), done.stdout
    assert (b"\0" in (folder / "outputs.json").read_bytes()) == (version == "8.5")
    code, printed, _ = command("verify", folder, "--outputs", folder / "outputs.json")
    assert (code, printed.count("passed")) == (0, 2)


@pytest.mark.parametrize(("target", "precision"), [("jetpack4", "fp32"), ("jetpack6", "fp16")])
def test_detectors_answers_are_checked(bench, target, precision):
    def model(boxes):
        return tf.image.combined_non_max_suppression(boxes @ weights(4, 4), tf.fill([1, 8, 1], 0.5), 8, 8, 1.0)

    folder = bench.built(model, options={"target": target, "precision": precision}, boxes=spec(1, 8, 1, 4)).folder
    boxes = np.load(folder / "golden.npz")["out/y0"]
    for answer, exit_code in ((boxes[:, ::-1], 0), (boxes + 0.3, 1)):
        done = build_sh(folder, VERSIONS[target], **answering(folder, y0=answer))
        assert (done.returncode, "not checked" in done.stdout) == (exit_code, False), done.stdout


def test_int8_engine_is_judged_by_its_noise(bench):
    np.savez(bench.folder / "data.npz", x=weights(32, 4, 4, 3))
    options = {"target": "jetpack6", "precision": "int8", "data": bench.folder / "data.npz"}
    folder = bench.built(small_cnn, options=options, x=batch_of(4, 4, 3)).folder
    done = build_sh(folder, "10.3")
    assert (done.returncode, "in the root mean square" in done.stdout) == (0, True)
    wrong = np.load(folder / "golden.npz")["out/y0"] * 1.3
    assert build_sh(folder, "10.3", **answering(folder, y0=wrong)).returncode == 1


def test_bundle_without_golden_data_says_that_it_was_not_checked(bench):
    folder = bench.built(tf.sin, options={"target": "jetpack6", "validate": False}, x=spec(3)).folder
    done = build_sh(folder, "10.3")
    assert (done.returncode, "not checked the answers: the bundle has no golden" in done.stdout) == (0, True)


@pytest.fixture
def ran(bench):
    folder = bench.built(two_inputs, options={"target": "jetpack5"}, **TWO_INPUTS).folder
    assert build_sh(folder, "8.5").returncode == 0
    return folder


@pytest.mark.parametrize("system", SYSTEMS)
def test_wrong_numbers_fail_and_leave_the_earlier_engine(ran, command, system):
    before = results_in(ran)
    wrong = np.load(ran / "golden.npz")["out/y0"]
    wrong[-1, -1] += 0.01
    done = build_sh(ran, "8.5", "--verbose", system=system, **answering(ran, y0=wrong))
    assert (done.returncode, "other answers than the source" in done.stderr) == (1, True)
    assert "failed      y0: is off by 0.01" in done.stdout and "passed      y1" in done.stdout
    assert results_in(ran) == before and not list(ran.glob(".build-*"))
    assert command("verify", ran, "--outputs", ran / "outputs.failed.json")[0] == 1

    done = build_sh(ran, "8.5", "--verbose", system=system, SKIP_CHECK="1", **answering(ran, y0=wrong))
    assert (done.returncode, "not checked the answers" in done.stdout) == (0, True)
    assert results_in(ran) != before and not (ran / "outputs.failed.json").exists()


@pytest.mark.parametrize("flag", ["--saveEngine", "--exportOutput"])
@pytest.mark.parametrize("exit_code", [0, 1])
def test_earlier_results_do_not_pass_for_those_that_trtexec_did_not_write(ran, flag, exit_code):
    before = results_in(ran)
    lazy = write_program(ran.parent / "lazy", f'case "$*" in *{flag}*) exit {exit_code} ;; esac\nexec {STAND_IN}')
    done = build_sh(ran, "8.5", "--verbose", TRTEXEC=lazy)
    assert (done.returncode, done.stderr.startswith("error: ")) == (1, True)
    assert results_in(ran) == before


def test_locale_with_decimal_commas_changes_no_verdict(ran):
    """mawk, and gawk when it keeps to POSIX, would read 0.5 as 0 there."""
    locale = ["localedef", "-i", "de_DE", "-f", "ISO-8859-1", ran.parent / "de_DE"]
    if not shutil.which("localedef") or subprocess.run(locale, capture_output=True).returncode:
        pytest.skip("this needs Debian's locales")
    german = {"LOCPATH": ran.parent, "LC_ALL": "de_DE", "POSIXLY_CORRECT": "1"}
    wrong = np.load(ran / "golden.npz")["out/y0"] * 1.001
    for system in ("mawk", "gawk"):
        assert build_sh(ran, "8.5", system=system, **german).returncode == 0
        assert build_sh(ran, "8.5", system=system, **german, **answering(ran, y0=wrong)).returncode == 1


def test_folders_name_stays_text(ran):
    folder = ran.rename(ran.parent / "-a b:c,'$(touch hacked)\\é\n")
    done = build_sh(folder, "8.5", system="busybox")
    assert (done.returncode, done.stdout.count("\npassed ")) == (0, 2), done.stderr
    assert not list(folder.parent.rglob("hacked"))


def test_verify_fails_on_other_answers_and_refuses_a_damaged_file(ran, command):
    text, path = (ran / "outputs.json").read_text(), ran.parent / "copy.json"
    first = text.partition('"y0"')[2].partition('"values" : [ ')[2].partition(",")[0]
    path.write_text(text.replace(first, str(float(first) + 0.01), 1))
    code, _, message = command("verify", ran, "--outputs", path)
    assert (code, "other answers" in message) == (1, True)
    assert command("verify", ran, "--outputs", path, "--atol", "0.1")[0] == 0
    for damaged in (text[:-9], text.replace(f"{first}, ", "", 1), text.replace("y0", "other"), ""):
        path.write_text(damaged)
        assert command("verify", ran, "--outputs", path)[0] == 2
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    assert command("verify", ran, "--outputs", path)[0] == 0


def test_build_sh_refuses_a_damaged_bundle_and_keeps_the_engine(ran):
    before = results_in(ran)
    for name in ("model.onnx", "inputs.bin", "golden.txt", "check.awk"):
        content = (ran / name).read_bytes()
        (ran / name).write_bytes(content[:-1])
        assert "the bundle is damaged" in build_sh(ran, "8.5", system="busybox").stderr
        (ran / name).write_bytes(content)
    assert results_in(ran) == before


def test_trtprep_build_leaves_the_script_working(ran, command):
    assert command("build", ran)[0] == 0
    assert not (ran / "outputs.json").exists()
    assert build_sh(ran, "8.5").returncode == 0


def test_what_build_sh_wrote_is_replaced_by_the_next_conversion(ran, bench):
    trtprep.convert(bench.frozen(tf.sin, x=spec(3)), ran, until="export")
    assert not {*RESULTS, "golden.txt", "check.awk"} & {path.name for path in ran.iterdir()}


def test_inputs_bin_holds_the_golden_feeds_in_the_engines_types(ran):
    golden, raw = np.load(ran / "golden.npz"), (ran / "inputs.bin").read_bytes()
    assert raw[:-4] == golden["in/image"].tobytes()
    assert_close(np.frombuffer(raw[-4:], "float32")[0], golden["in/scale"].astype("float32"))
