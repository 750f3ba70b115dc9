"""Run the sweep through TFLite: choose the order, keep the verdicts so that a run can resume, and count them."""

from __future__ import annotations

import functools
import json
import os
import signal
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from tests.pool import Process, do_all
from tests.sweep.judge import Verdict, with_tf2onnx, with_trtprep
from tests.sweep.page import Results
from tests.sweep.rows import Case, one_of_each_op
from tests.sweep.table import CASES
from tests.sweep.tflite import AS_DELEGATE, OFF_TIES, OVERFLOWS, has_flex, judge_file, key_of, stored_reference

_BUILT = frozenset(one_of_each_op(CASES))  # the others end with their ONNX, since a build takes most of the time
_MOST_SECONDS = 120  # a wrong loop may never end
_FAULTS = ("wrong", "crashed")


def sweep_through_tflite(cases: Sequence[Case], is_peer: bool, cache: Path | None, jobs: int | None) -> int:
    """Print the counts, and each fault of ours. Return the exit code."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = cache or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        results = dict(_verdicts(cases, is_peer, folder, jobs or os.cpu_count() or 1))
    _print_counts(results)
    faults = {} if is_peer else {case: verdict for case, verdict in results.items() if verdict.word in _FAULTS}
    for case, verdict in faults.items():
        print(f"{verdict.word:8} {case}\n         {' '.join(verdict.detail.split())[:300]}")
    return 1 if faults else 0


def _verdicts(cases: Sequence[Case], is_peer: bool, folder: Path, jobs: int) -> Iterator[tuple[Case, Verdict]]:
    """Yield the verdicts that the folder holds, and judge the other cases. A fault of ours is always tried again."""

    def stored(position: int) -> Path:
        return _file(folder, position).with_suffix(".tf2onnx.json" if is_peer else ".trtprep.json")

    waiting = []
    for position in _every_op_first(cases):
        if stored(position).exists():
            word, detail, ops = json.loads(stored(position).read_text())
            if is_peer or word not in _FAULTS:
                yield CASES[position], Verdict(word, detail, frozenset(ops))
                continue
        waiting.append(position)
    work, crashed = functools.partial(_judge_at, is_peer, folder), functools.partial(Verdict, "crashed")
    for position, verdict in do_all(waiting, [Process(work, crashed) for _ in range(jobs)]):
        if reference := stored_reference(_file(folder, position)):  # which tells whose crash it was
            verdict = (
                Verdict("invalid", reference.failure) if reference.failure else verdict._replace(ops=reference.ops)
            )
        stored(position).write_text(json.dumps([verdict.word, verdict.detail, sorted(verdict.ops)]))
        yield CASES[position], verdict


def _every_op_first(cases: Sequence[Case]) -> list[int]:
    """Return the cases' positions in the table: the last of each op, then the last but one of each, and so on."""
    positions = {case: position for position, case in enumerate(CASES)}
    seen: Counter[str] = Counter()
    turns = []
    for case in reversed(cases):
        seen[case.op] += 1
        turns.append((seen[case.op], positions[case]))
    return [position for _, position in sorted(turns)]


def _file(folder: Path, position: int) -> Path:
    return folder / f"{key_of(CASES[position], position)}.tflite"


def _judge_at(is_peer: bool, folder: Path, position: int) -> Verdict:
    signal.alarm(_MOST_SECONDS)  # which ends the process, unless the next case begins first
    case = CASES[position]
    until = "build" if case in _BUILT else "export"
    convert = functools.partial(with_tf2onnx if is_peer else with_trtprep, until=until)
    return judge_file(case, convert, _file(folder, position))


def _print_counts(results: Results) -> None:
    made = [verdict for verdict in results.values() if verdict.word != "invalid"]
    print(f"Cases: {len(results)}; skipped, since TFLite can't do them: {len(results) - len(made)}")
    for title, is_flex in (("Only builtin ops", False), ("With Flex ops", True)):
        counts = Counter(verdict.word for verdict in made if has_flex(verdict.ops) == is_flex)
        print(f"{title}: " + "; ".join(f"{word}: {counts[word]}" for word in ("correct", "refused", *_FAULTS)))
    for condition in OVERFLOWS, AS_DELEGATE, OFF_TIES:
        print(f"Correct {condition}: {sum(verdict.detail == condition for verdict in made)}")
