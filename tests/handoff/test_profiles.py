"""build.sh and Triton's configuration, for several profiles and an empty cache."""

import json
import re

import numpy as np
import pytest

from trtprep.bundle.manifest import Manifest
from trtprep.handoff.triton import configuration
from trtprep.options.profile import corner_shapes
from trtprep.options.shapes import parse_shape
from trtprep.report.model import Tensor

from tests.engine import decoder
from tests.handoff.devices import build_sh


@pytest.mark.parametrize(
    ("target", "version", "system", "count"),
    [
        ("jetpack4", "8.2", "busybox", 1),
        ("trt8", "8.6", "gawk", 1),
        ("jetpack6", "10.3", "mawk", 2),
        ("trt11", "11.1", "busybox", 2),
    ],
)
def test_script_builds_the_profiles_that_trtexec_can_and_checks_each_sample(
    tmp_path, command, target, version, system, count
):
    folder = tmp_path / "out"
    notices = " ".join(decoder.write_bundle(folder, target).stage("export").notices)
    done = build_sh(folder, version, system=system)
    assert done.returncode == 0, done.stdout + done.stderr
    profiles = json.loads((folder / "model.engine").read_text())["profiles"]
    assert (len(profiles), profiles[0]["min"]["cache"], profiles[-1]["max"]["cache"][2]) == (count, [2, 1, 0, 4], 31)
    assert ("only one profile" in done.stdout) == ("only one profile" in notices) == (count == 1)

    def passed(printed):
        return sorted(re.findall(r"^passed +(.*?):", printed, re.MULTILINE))

    code, printed, _ = command("verify", folder, "--outputs", folder / "outputs.json")
    assert (code, passed(printed)) == (0, passed(done.stdout))
    assert {"summary (profile 0)", "summary (profile 1)", "aged (profile 1)"} <= set(passed(printed))
    assert len(json.loads((folder / "outputs.json").read_text())) == 2


def test_script_keeps_no_engine_whose_second_profile_is_wrong(tmp_path, command):
    folder = tmp_path / "out"
    decoder.write_bundle(folder)
    np.savez(tmp_path / "wrong.npz", summary=np.load(folder / "golden.npz")["profile1/out/summary"] * np.float32(1.01))
    done = build_sh(folder, "10.16", ANSWERS=tmp_path / "wrong.npz", FAULTY_PROFILE="1")
    assert (done.returncode, (folder / "model.engine").exists()) == (1, False)
    assert re.findall(r"^failed +(.*?):", done.stdout, re.MULTILINE) == ["summary (profile 1)"]
    code, _, said = command("verify", folder, "--outputs", folder / "outputs.failed.json")
    assert (code, "'summary (profile 1)'" in said) == (1, True)

    # A file with only the first run does not pass for the second.
    first, _ = json.loads((folder / "outputs.failed.json").read_text())
    (tmp_path / "first.json").write_text(json.dumps(first))
    assert "unverified  profile 1" in command("verify", folder, "--outputs", tmp_path / "first.json")[1]


def test_triton_is_told_the_profiles_that_the_engine_will_have():
    text = configuration("decoder", decoder.manifest("trt10"))
    assert 'instance_group { profile: ["0", "1"] }' in text
    assert ("max_batch_size: 0" in text, "dims: [2, -1, -1, 4]" in text) == (True, True)
    assert "instance_group" not in configuration("decoder", decoder.manifest("jetpack5"))


def most_rows(*shapes, ties=()):
    profiles = [corner_shapes(parse_shape(shape)) for shape in shapes]
    tensor = Tensor("x", "float32", [-1, -1], profiles[0], profiles=profiles, ties=list(ties))
    manifest = Manifest("trt10", "fp32", [tensor], [Tensor("y", "float32", [-1, 2])], {}, is_batched=True)
    return int(re.search(r"max_batch_size: (\d+)", configuration("model", manifest))[1])


def test_triton_batches_only_if_some_profile_holds_each_batch_that_it_may_form():
    assert most_rows("1x8", "2..32x8") == most_rows("1..32x1..8", "1..32x9..64") == most_rows("4x8", "1..32x1..8") == 32
    assert most_rows("1x8", "32x8") == most_rows("1..32x1..8", "1..2x9..64") == 0
    square = [{"axis": axis, "size": "n", "offset": 0} for axis in (0, 1)]
    assert most_rows("1..8x1..8", ties=square) == 0
