"""What users stored with a released version, and the names that its docs showed, go on working."""

import json
import shutil

import numpy as np
import pytest

from trtprep.bundle.manifest import read_manifest
from trtprep.report.model import read_report

from tests.support import TESTS


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(TESTS / "released" / "format1_recipe", tmp_path / "stored")


def content_of(path):
    return json.loads(path.read_text())


def keys_of(old, new):
    """Return `new` without the keys that have been added since `old`, at any depth."""
    if isinstance(old, dict):
        return {key: keys_of(old[key], new[key]) for key in old}
    if isinstance(old, list) and len(old) == len(new):
        return list(map(keys_of, old, new))
    return new


@pytest.mark.parametrize("target", ["rtx", "jetpack4"])
def test_manifest_and_report_lose_nothing(stored, target):
    folder = stored / "engines" / target
    old, new = content_of(folder / "manifest.json"), json.loads(read_manifest(folder).to_json())
    del old["trtprep"]
    assert keys_of(old, new) == old
    old, new = content_of(folder / "report.json"), read_report(folder / "report.json", "").to_dict()
    for key in ("model", "source_format", "stages", "command", "graph"):
        assert new[key] == old[key]


def test_bundle_is_built_with_its_stored_settings_and_profile(stored, command):
    folder = stored / "engines" / "rtx"
    old = content_of(folder / "manifest.json")["built"]
    assert command("build", folder)[0] == 0
    new = content_of(folder / "manifest.json")["built"]
    assert (new["settings"], new["profiles"]) == (old["settings"], old["profiles"])


@pytest.mark.parametrize(("shift", "exit_code"), [(0, 0), (0.1, 1)])
def test_outputs_from_the_device_are_verified(stored, command, shift, exit_code):
    folder = stored / "engines" / "jetpack4"
    shares = np.load(folder / "golden.npz")["out/shares"] + shift
    outputs = [{"name": "shares", "dimensions": "3x3", "values": shares.ravel().tolist()}]
    (stored / "outputs.json").write_text(json.dumps(outputs))
    assert command("verify", folder, "--outputs", stored / "outputs.json")[0] == exit_code


def test_recipe_runs_again_over_its_old_bundles(stored, command):
    paths = [stored / "engines" / target / "manifest.json" for target in ("rtx", "jetpack4")]
    before = list(map(content_of, paths))
    assert command("convert", "--recipe", stored / "recipe.toml")[0] == 0
    for old, new in zip(before, map(content_of, paths)):
        for key in ("target", "precision", "inputs", "outputs", "settings", "rtol"):
            assert keys_of(old[key], new[key]) == old[key]


def test_documented_decorators_are_the_real_ones():
    from trtprep.export.lowering.tracing import lowering
    from trtprep.passes import definitions
    from trtprep.passes.lowerings import tracing
    from trtprep.rewrite.driver import rewrite

    assert (rewrite, lowering) == (definitions.rewrite, tracing.lowering)
