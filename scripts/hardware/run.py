"""Build and run each bundle of a pack on this machine, and print one table.

The exit code is 0 if every bundle passed, 1 if one failed, 2 for a bad argument, and 3 if none failed but some answers
were not checked.
"""

# Each pack holds a copy of this file. It must run on JetPack 4's Python 3.6, with only the standard library.

import argparse
import collections
import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

CONTENTS = "contents.json"
PASSED = "passed"
NOT_CHECKED = "not checked"
WRONG = "WRONG"  # the engine ran, and gave other answers
FAILED = "FAILED"  # it was not built, or did not run
_BYTES_PER_JOB = 2 * 2**30  # a builder takes about this much, and a Jetson's GPU shares its memory
_MOST_JOBS = 8
_MOST_LETTERS = 160  # of a table's last column


class Outcome(NamedTuple):
    word: str
    detail: str


class Row(NamedTuple):
    bundle: str
    outcome: Outcome
    seconds: float


class Finished(NamedTuple):
    """A command that has ended."""

    code: int
    stdout: str
    stderr: str


class Commands:
    """Runs commands for several threads. Each gets a process group, so that it can be ended with its children."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._lock = threading.Lock()
        self._running: set[subprocess.Popen] = set()
        self._is_stopped = False

    def run(self, command: "list[str]") -> Finished:
        with self._lock:
            if self._is_stopped:
                return Finished(1, "", "error: interrupted")
            pipe = subprocess.PIPE
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, start_new_session=True
            )
            self._running.add(process)
        try:
            stdout, stderr = process.communicate(timeout=self._timeout)
        except subprocess.TimeoutExpired:
            _kill(process)
            stdout, stderr = process.communicate()
            stderr += f"\nerror: it took over {self._timeout:g} seconds. --timeout allows more.\n".encode()
        with self._lock:
            self._running.remove(process)
        return Finished(process.returncode, stdout.decode(errors="replace"), stderr.decode(errors="replace"))

    def stop(self) -> None:
        with self._lock:
            self._is_stopped = True
            for process in self._running:
                _kill(process)


def _kill(process: subprocess.Popen) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def add_arguments(parser: argparse.ArgumentParser, default_folder: "Path | None") -> None:
    add = parser.add_argument
    add(
        "folder",
        metavar="DIR",
        type=Path,
        nargs="?" if default_folder else None,
        default=default_folder,
        help="the pack",
    )
    add(
        "--with",
        dest="route",
        choices=["trtexec", "bindings", "runner"],
        help="each bundle's build.sh, `trtprep build` in this Python, or build.sh and then the bundle's run.py. "
        "Default: trtexec, but bindings for rtx",
    )
    add("--only", metavar="REGEX", default="", help="run only the bundles whose names match")
    add("--jobs", type=int, default=_default_jobs(), help="how many to build at a time. Default here: %(default)s")
    add("--timeout", metavar="SECONDS", type=float, default=1800, help="for each bundle. Default: %(default)s")
    add("--logs", metavar="DIR", type=Path, help="for what each build printed. Default: logs, in the pack")


def _default_jobs() -> int:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return max(1, min(os.cpu_count() or 1, round(memory / _BYTES_PER_JOB), _MOST_JOBS))


def run_pack(arguments: argparse.Namespace) -> int:
    """Print the table, and return the exit code."""
    folder = arguments.folder
    logs = arguments.logs or folder / "logs"
    try:
        contents = json.loads((folder / CONTENTS).read_text("utf-8"))
        names = [name for name in contents["bundles"] if re.search(arguments.only, name)]
        is_rtx = contents["target"] == "rtx"
    except (OSError, ValueError, KeyError, TypeError) as error:
        return _refuse(f"'{folder}' is not a pack ({error}). Give the folder that `hardware_check.py pack` wrote.")
    except re.error as error:
        return _refuse(f"--only: {error}.")
    route = arguments.route or ("bindings" if is_rtx else "trtexec")
    if not names:
        return _refuse(f"no bundle's name matches '{arguments.only}'.")
    if arguments.jobs < 1 or not arguments.timeout > 0:
        return _refuse("--jobs and --timeout must be above 0.")
    if is_rtx and route == "trtexec":
        return _refuse("TensorRT-RTX has no trtexec. Use --with bindings.")
    try:
        logs.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        return _refuse(f"can't write to '{logs}': {error.strerror}. Choose another folder with --logs.")

    print(f"{len(names)} bundles for {contents['title']}, with {route}, {arguments.jobs} at a time", flush=True)
    commands = Commands(arguments.timeout)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        try:
            rows = list(pool.map(lambda name: _check(folder / name, route, commands, logs), names))
        except KeyboardInterrupt:
            commands.stop()
            return 130
    _print_table(rows, contents["bundles"])
    print(f"What each build printed is in {logs}.")
    words = {row.outcome.word for row in rows}
    if words & {WRONG, FAILED}:
        return 1
    return 3 if NOT_CHECKED in words else 0


def _refuse(message: str) -> int:
    print(f"error: {message}", file=sys.stderr)
    return 2


def _check(bundle: Path, route: str, commands: Commands, logs: Path) -> Row:
    """Build a copy of the bundle, so that the pack stays small and no earlier engine can pass for a new one."""
    start = time.monotonic()
    try:
        with tempfile.TemporaryDirectory() as scratch:
            copy = shutil.copytree(str(bundle), str(Path(scratch, bundle.name)))
            if route != "bindings":
                finished = commands.run(["sh", str(Path(copy, "build.sh"))])
                if route == "runner" and not finished.code:
                    finished = commands.run([sys.executable, str(Path(copy, "run.py")), "--runs=10", "--warm-up=0"])
                outcome = _outcome_of_script(finished)
            else:
                finished = commands.run([sys.executable, "-m", "trtprep", "build", copy, "--json"])
                outcome = _outcome_of_trtprep(finished)
        (logs / f"{bundle.name}.log").write_text(finished.stdout + finished.stderr, "utf-8")
    except OSError as error:
        outcome = Outcome(FAILED, str(error))
    print(f"{bundle.name}: {outcome.word}", file=sys.stderr, flush=True)
    return Row(bundle.name, outcome, time.monotonic() - start)


def _outcome_of_script(finished: Finished) -> Outcome:
    """build.sh and run.py print a line for each output, which starts with its status."""
    lines = collections.defaultdict(list)
    for status, detail in re.findall(r"^(passed|failed|not checked) +(.*)", finished.stdout, re.MULTILINE):
        lines[status].append(detail)
    if lines["failed"]:
        return Outcome(WRONG, _first_and_others(lines["failed"]))
    if finished.code:
        return Outcome(FAILED, _first_error(finished))
    if lines["not checked"] or not lines["passed"]:
        return Outcome(NOT_CHECKED, _first_and_others(lines["not checked"] or ["nothing was compared"]))
    # build.sh warns if ANY_VERSION let it go on with another TensorRT.
    warning = re.search(r"^warning: (.*)", finished.stderr, re.MULTILINE)
    return Outcome(PASSED, warning[1] if warning else "")


def _outcome_of_trtprep(finished: Finished) -> Outcome:
    if finished.code:
        wrong = re.search(r"gives other answers than the source: (.*)", finished.stderr)
        return Outcome(WRONG, wrong[1]) if wrong else Outcome(FAILED, _first_error(finished))
    stage = json.loads(finished.stdout)["stages"][-1]
    unchecked = [f"{check['name']}: {check['detail']}" for check in stage["checks"] if check["status"] != "passed"]
    if unchecked or not stage["checks"]:
        return Outcome(NOT_CHECKED, _first_and_others(unchecked or ["trtprep compared nothing"]))
    return Outcome(PASSED, stage["summary"])  # which names the TensorRT


def _first_and_others(details: "list[str]") -> str:
    return details[0] if len(details) == 1 else f"{len(details)} outputs, first {details[0]}"


def _first_error(finished: Finished) -> str:
    """Return TensorRT's first error, which is the cause of the later ones, or else the command's own."""
    for pattern in (r"\[E\] (.*)", r"^error: (.*)"):
        found = re.search(pattern, finished.stdout + "\n" + finished.stderr, re.MULTILINE)
        if found:
            return found[1]
    lines = finished.stderr.strip().splitlines()
    return lines[-1] if lines else f"exit code {finished.code}"


def _print_table(rows: "list[Row]", bundles: dict) -> None:
    width = max(len("bundle"), *(len(row.bundle) for row in rows))
    print(f"\n{'bundle':<{width}}  {'result':<11}  seconds")
    for row in rows:
        # JetPack 4's Python prints only ASCII where no locale is set.
        detail = row.outcome.detail[:_MOST_LETTERS].encode("ascii", "replace").decode()
        print(f"{row.bundle:<{width}}  {row.outcome.word:<11}  {row.seconds:7.1f}  {detail}".rstrip())
    counts = collections.Counter(row.outcome.word for row in rows)
    print("\n" + ", ".join(f"{counts[word]} {word.lower()}" for word in (PASSED, WRONG, FAILED, NOT_CHECKED)))

    tried = {op for row in rows for op in bundles[row.bundle]["ops"]}
    proven = {op for row in rows if row.outcome.word == PASSED for op in bundles[row.bundle]["ops"]}
    print(f"{len(proven)} of {len(tried)} ONNX ops are in a bundle that passed.")
    if proven and tried - proven:
        print(f"In none: {' '.join(sorted(tried - proven))}")


if __name__ == "__main__":
    own_parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(own_parser, default_folder=Path(__file__).parent)
    sys.exit(run_pack(own_parser.parse_args()))
