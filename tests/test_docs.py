"""The docs' snippets, the samples and the generated page must be true of the code."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from trtprep.cli.main import main

ROOT = Path(__file__).parents[1]


def test_python_snippets_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for page in ("python", "validation", "precision", "architecture"):
        for snippet in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text(), re.DOTALL):
            exec(snippet, names)
    assert "model.engine" in names["report"].files
    assert names["remove_double_negation"].name == "remove_double_negation"


@pytest.mark.parametrize("page", ["README", "docs/command-line", "docs/troubleshooting", "docs/recipes"])
def test_commands_print_what_the_docs_show(page, tmp_path, monkeypatch, command, landmark_model):
    monkeypatch.chdir(tmp_path)
    shutil.copy(landmark_model, "frozen.pb")
    text = (ROOT / f"{page}.md").read_text()
    Path("recipe.toml").write_text("".join(re.findall(r"```toml\n(.*?)```", text, re.DOTALL)))
    sessions = re.findall(r"```console\n\$ trtprep (.*?)\n(.*?)```", text, re.DOTALL)
    assert sessions
    for typed, shown in sessions:
        code, printed, _ = command(*shlex.split(typed))
        assert code == 0
        assert set(map(wording, shown.splitlines())) - {"..."} <= set(map(wording, ["", *printed.splitlines()]))


def wording(line):
    """Times and errors vary from one machine to the next, and the tables' widths with them."""
    return " ".join(re.sub(r"[\d.]+ s |max error [\d.e-]+|[\d.]+, [\d.]+ MB|\u2500+", "", line).split())


@pytest.fixture(scope="module")
def landmark_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sample")
    subprocess.run([sys.executable, ROOT / "samples" / "landmark_cnn.py", folder], capture_output=True, check=True)
    return folder / "landmark_cnn" / "frozen.pb"


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in titles], page.name


@pytest.mark.parametrize("name", ["rewrites_page.py", "parser_page.py"])
def test_generated_page_is_up_to_date(name):
    script = runpy.run_path(str(ROOT / "scripts" / name))
    assert script["PAGE"].read_text() == script["page"](), f"run python scripts/{name}"


def test_every_flag_is_documented(capsys):
    for command in ("convert", "inspect", "debug", "build", "verify", "bench"):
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


def test_sample_generates_the_same_text_as_tensorflow(tmp_path):
    command = [sys.executable, ROOT / "samples" / "text_generation.py", tmp_path]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    wanted, got = re.findall(r"'(once upon.*)'", printed)
    assert got == wanted
    assert len(set(got)) > 10  # a text of one repeated letter would show little
    assert re.search(r"build .* 2 profiles", printed)


def test_sample_detector_gets_an_engine_of_fixed_shapes(tmp_path):
    command = [sys.executable, ROOT / "samples" / "small_detector.py", tmp_path]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert re.search(r"export +passed", printed)
    assert "boxes: float32 [-1, 10, 4]" in printed
    assert list(tmp_path.rglob("model.engine"))
