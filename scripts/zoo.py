"""Export models with their real exporters, convert them, and compare model.onnx with the exporters' own answers."""

import argparse
import json
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import onnx
import onnxruntime
from benchmark import CONVERT, RunFailed, run_once
from zoo_models.environments import python_of
from zoo_models.sequence_table import SEQUENCE_ENTRIES
from zoo_models.table import ENTRIES, Entry

from trtprep.validate.compare import Tolerance, compare
from trtprep.validate.detections import in_reference_order

HERE = Path(__file__).resolve().parent
DOCS = HERE.parent / "docs"
PAGES = {DOCS / "tested-models.md": ENTRIES, DOCS / "tested-sequence-models.md": SEQUENCE_ENTRIES}
_TABLES_START = "<!-- scripts/zoo.py writes what follows. -->"
_TOLERANCE = Tolerance(rtol=1e-3, atol=1e-3)
_TIE = 1e-4


class Result(NamedTuple):
    """`detail` is the export's status in the report, or else what went wrong."""

    verdict: Literal["right", "refused", "wrong"]
    detail: str
    seconds: float = 0
    megabytes: float = 0
    suppressions: int = 0  # Loop and NonMaxSuppression nodes


def export(entry: Entry, root: Path) -> Path | None:
    """Run the exporter, unless it has written this model already. Return the model's folder, or None if it fails."""
    folder, settings = root / entry.name, json.dumps(entry.settings)
    receipt = folder / "settings.json"
    if receipt.exists() and receipt.read_text() == settings:
        return folder
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    command = [python_of(entry.environment, root), HERE / "zoo_models" / entry.environment.script, settings, folder]
    with (folder / "export.log").open("w") as log:
        if subprocess.run(command, stdout=log, stderr=subprocess.STDOUT).returncode:
            print(f"The exporter of {entry.name} failed: see {log.name}.", flush=True)
            return None
    receipt.write_text(settings)
    return folder


def judge(entry: Entry, folder: Path, precision: str) -> Result:
    """Convert and build the model. The answers are compared in FP32 only: `trtprep` measures a lower precision."""
    try:
        cost = run_once([*CONVERT, *shlex.split(entry.flags), "--precision", precision], folder)
    except RunFailed as failure:
        (folder / f"{precision}.log").write_text(failure.output)
        return Result("refused", " ".join(failure.output.rpartition("error: ")[2].split())[:200])
    path = folder / "bundle" / "model.onnx"
    difference = _difference(path, folder / "io.npz") if precision == "fp32" else None
    if difference and all(_difference(path, each) for each in folder.glob("nudged-*.npz")):
        return Result("wrong", difference)
    stages = json.loads(path.with_name("report.json").read_text())["stages"]
    status = _status(next(stage for stage in stages if stage["name"] == "export"))
    ops = [node.op_type for node in onnx.load(path, load_external_data=False).graph.node]
    return Result("right", status, cost.wall, cost.megabytes, ops.count("Loop") + ops.count("NonMaxSuppression"))


def _status(stage: dict[str, Any]) -> str:
    """Return the stage's status, with the name of the first check that left it unverified."""
    unverified = [each for each in stage["checks"] if each["status"] == "unverified" and each["kind"] != "inner"]
    return f"unverified (`{unverified[0]['name'].rpartition('/')[2]}`)" if unverified else stage["status"]


def _difference(path: Path, answers: Path) -> str | None:
    """Describe the first output that is off. Detections whose scores tie may come in any order."""
    arrays = np.load(answers)
    feeds, wants = (
        {key[len(side) :]: arrays[key] for key in arrays if key.startswith(side)} for side in ("in/", "out/")
    )
    gots = dict(zip(wants, onnxruntime.InferenceSession(path).run(list(wants), feeds)))
    gots = _with_tied_labels(wants, _with_proposals_in_order(wants, gots))
    if (nudged := answers.with_name("nudged_masks.npy")).exists():
        wants["detection_masks"] = _nearest_masks([wants["detection_masks"], *np.load(nudged)], gots["detection_masks"])
    (ordered,), _ = in_reference_order([wants], [gots], _TOLERANCE)
    checks = (compare(name, "output", [wants[name]], [ordered[name]], _TOLERANCE) for name in wants)
    return next((f"'{check.name}' {check.detail}" for check in checks if check.status == "failed"), None)


def _nearest_masks(answers: list[np.ndarray], got: np.ndarray) -> np.ndarray:
    """For each detection, pick the mask nearest to ours among the exporter's answers, which rounding tips between."""
    stacked = np.stack(answers)
    nearest = np.abs(stacked - got).max(axis=(-2, -1), keepdims=True).argmin(axis=0, keepdims=True)
    return np.take_along_axis(stacked, nearest, axis=0)[0]


def _with_proposals_in_order(wants: dict[str, np.ndarray], gots: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Undo swaps of neighbours in the API's raw outputs, which are sorted by scores that it does not return."""
    if "detection_anchor_indices" not in wants:
        return gots
    gots = {name: array.copy() for name, array in gots.items()}
    for image, wanted in enumerate(wants["raw_detection_boxes"]):
        boxes, indices = gots["raw_detection_boxes"][image], gots["detection_anchor_indices"][image]
        for row in range(len(wanted) - 1):
            pair, swapped = [row, row + 1], [row + 1, row]
            errors = [np.abs(boxes[order] - wanted[pair]).max() for order in (pair, swapped)]
            if errors[1] <= _TOLERANCE.atol < errors[0]:
                for name in ("raw_detection_boxes", "raw_detection_scores"):
                    gots[name][image, pair] = gots[name][image, swapped]
                in_pair = np.isin(indices, pair)
                indices[in_pair] = 2 * row + 1 - indices[in_pair]
    return gots


def _with_tied_labels(wants: dict[str, np.ndarray], gots: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Where an arg-max has picked a class whose score ties with the exporter's best, take the exporter's label."""
    if wants.keys() != {"scores", "labels"}:
        return gots
    picked = np.take_along_axis(wants["scores"], gots["labels"][..., None], -1)[..., 0]
    is_tied = wants["scores"].max(-1) - picked <= _TIE
    return gots | {"labels": np.where(is_tied, wants["labels"], gots["labels"])}


def stored_result(entry: Entry, root: Path, precision: str) -> Result:
    return Result(*json.loads((root / entry.name / f"{precision}.json").read_text()))


def write_page(page: Path, entries: list[Entry], root: Path) -> None:
    lines = []
    for environment in dict.fromkeys(entry.environment for entry in entries):
        lines += ["", f"## {environment.title}", "", "| Model | Command | Result |", "|-|-|-|"]
        for entry in (each for each in entries if each.environment is environment):
            result = stored_result(entry, root, "fp32")
            command = f"trtprep convert model -o out {entry.flags}".strip()
            lines.append(f"| {entry.about} | `{command}` | {result.verdict.capitalize()}: {result.detail} |")
    titles = "| Model | Precision | Export | Seconds | Peak MB | Loops and NMS nodes |"
    lines += ["", "## Time and memory at real size", "", titles, "|-|-|-|-|-|-|"]
    for entry in (each for each in entries if each.is_real_size):
        for precision in ("fp32", "fp16"):
            _, detail, seconds, megabytes, loops = stored_result(entry, root, precision)
            lines.append(
                f"| {entry.about} | {precision.upper()} | {detail} | {seconds:.0f} | {megabytes:,.0f} | {loops} |"
            )
    introduction = page.read_text().partition(_TABLES_START)[0]
    page.write_text("\n".join([introduction + _TABLES_START, *lines, ""]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("pattern", nargs="?", default="", help="run only the models whose names match this regex")
    add("--folder", type=Path, required=True, help="keep the environments, models and results here (about 12 GB)")
    add("--export-only", action="store_true", help="convert nothing")
    add("--page", action="store_true", help="only write the docs' pages for which all results are stored")
    given = parser.parse_args()
    root = given.folder.resolve()
    root.mkdir(exist_ok=True)
    if given.page:
        for page, entries in PAGES.items():
            if all((root / entry.name / "fp32.json").exists() for entry in entries):
                write_page(page, entries, root)
        return 0
    has_failed = False
    for entry in (each for each in [*ENTRIES, *SEQUENCE_ENTRIES] if re.search(given.pattern, each.name)):
        folder = export(entry, root)
        has_failed |= folder is None
        if folder is None or given.export_only:
            continue
        for precision in ["fp32", "fp16"] if entry.is_real_size else ["fp32"]:
            # A child starts with the peak memory of its parent, so each conversion gets a new and small one.
            with ProcessPoolExecutor(1) as pool:
                result = pool.submit(judge, entry, folder, precision).result()
            (folder / f"{precision}.json").write_text(json.dumps(result))
            print(f"{result.verdict:8} {result.seconds:4.0f} s  {entry.name} {precision}: {result.detail}", flush=True)
            has_failed |= result.verdict == "wrong"
    return 1 if has_failed else 0


if __name__ == "__main__":
    sys.exit(main())
