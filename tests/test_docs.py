"""The docs' snippets, the samples and the generated page must be true of the code."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from trtprep.cli.main import main

ROOT = Path(__file__).parents[1]


def test_python_snippets_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for page in ("python", "validation", "architecture"):
        for snippet in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text(), re.DOTALL):
            exec(snippet, names)
    assert "model.engine" in names["report"].files
    assert names["remove_double_negation"].name == "remove_double_negation"


def test_rewrites_page_is_up_to_date():
    script = runpy.run_path(str(ROOT / "scripts" / "rewrites_page.py"))
    assert script["PAGE"].read_text() == script["page"](), "run python scripts/rewrites_page.py"


def test_every_flag_is_documented(capsys):
    for command in ("convert", "build", "verify", "bench"):
        with pytest.raises(SystemExit):
            main([command, "--help"])
    flags = set(re.findall(r"--[a-z-]+", capsys.readouterr().out)) - {"--help"}
    assert flags == set(re.findall(r"--[a-z][a-z-]+", (ROOT / "docs" / "command-line.md").read_text()))


@pytest.mark.parametrize(
    ("sample", "gone"),
    [
        ("landmark_cnn", "TensorArray"),
        ("nested_jit", "PartitionedCall"),
        ("addn_batch", "AddN"),
        ("training_and_debug", "Assert"),
    ],
)
def test_sample_shows_before_and_after(tmp_path, sample, gone):
    command = [sys.executable, ROOT / "samples" / f"{sample}.py", tmp_path]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert gone in re.search(r"^before: .*", printed, re.MULTILINE)[0]
    assert gone not in re.search(r"^after: .*", printed, re.MULTILINE)[0]
    assert list(tmp_path.rglob("model.engine"))
