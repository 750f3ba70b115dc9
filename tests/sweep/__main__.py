"""Run the operator sweep. Exit 1 if any case has another verdict than the table expects."""

from __future__ import annotations

import argparse
import functools
import os
import re
import sys
from pathlib import Path

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"

from rich.progress import track

from trtprep.export.scan import exported_ops

from tests.sweep.judge import Converter, with_tf2onnx, with_trtprep
from tests.sweep.page import Results, tally, write_page
from tests.sweep.pool import judge_all
from tests.sweep.rows import Case, one_of_each_op
from tests.sweep.table import CASES, FAMILIES
from tests.sweep.tflite_run import sweep_through_tflite


def main() -> int:
    parser = _parser()
    arguments = parser.parse_args()
    cases = [case for case in CASES if re.search(arguments.pattern, str(case))]
    if arguments.quick:
        cases = one_of_each_op(cases)
    is_whole = len(cases) == len(CASES) and not arguments.skip_invalid
    if arguments.page and not is_whole:
        parser.error("--page needs every case")
    if arguments.tflite:
        return sweep_through_tflite(cases, arguments.peer, arguments.cache, arguments.jobs)
    if arguments.peer:
        _run(cases, with_tf2onnx, arguments.jobs)
        return 0

    results = _run(cases, functools.partial(with_trtprep, target=arguments.target), arguments.jobs)
    if arguments.skip_invalid:
        results = _without_invalid(results)
    surprises = {case: verdict for case, verdict in results.items() if verdict.word != case.expected}
    for case, verdict in surprises.items():
        print(f"{verdict.word:8} {case}\n         {' '.join(verdict.detail.split())[:300]}")
    unswept = _unswept_ops(results) if is_whole else []
    if unswept:
        print(f"These ops are exported, and no case holds them: {', '.join(unswept)}")
    if arguments.page and not surprises:
        write_page(FAMILIES, results, _run(cases, with_tf2onnx, arguments.jobs))
    return 1 if surprises or unswept else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m sweep", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run only the cases that match this regex")
    parser.add_argument("--quick", action="store_true", help="run one case of each op")
    parser.add_argument("--peer", action="store_true", help="convert with plain tf2onnx instead, and only count")
    parser.add_argument("--target", default="rtx", help="for other targets the ONNX is checked, and nothing is built")
    parser.add_argument("--jobs", type=int, help="how many processes to use; by default, one for each core")
    parser.add_argument("--skip-invalid", action="store_true", help="skip what an older TensorFlow can't run itself")
    parser.add_argument("--page", action="store_true", help="run all cases with both, and write docs/operators.md")
    parser.add_argument("--tflite", action="store_true", help="send each case through TFLite's converter first")
    parser.add_argument("--cache", type=Path, help="with --tflite, keep the files and verdicts here, and resume")
    return parser


def _run(cases: list[Case], convert: Converter, jobs: int | None) -> Results:
    """Judge the cases, print the totals, and return the verdicts in the table's order."""
    verdicts = dict(track(judge_all(cases, convert, jobs), total=len(cases), transient=True, auto_refresh=False))
    results = {case: verdicts[case] for case in cases}
    print("; ".join(f"{name}: {count}" for name, count in tally(results).items()))
    return results


def _without_invalid(results: Results) -> Results:
    """Name and count the cases that TensorFlow itself can't run, and return the others."""
    skipped = [case for case, verdict in results.items() if verdict.word == "invalid"]
    for case in skipped:
        print(f"skipped  {case}\n         {results[case].detail}")
    print(f"Cases skipped: {len(skipped)}")
    return {case: verdict for case, verdict in results.items() if verdict.word != "invalid"}


def _unswept_ops(results: Results) -> list[str]:
    swept = {op for verdict in results.values() for op in verdict.ops}
    return sorted(exported_ops() - swept)


if __name__ == "__main__":
    sys.exit(main())
