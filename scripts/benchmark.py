"""Convert models with trtprep and with tf2onnx, each as a whole process, and compare the cost and the graphs."""

import argparse
import compileall
import contextlib
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
import psutil

MODELS = ["MobileNetV2", "EfficientNetB0", "ResNet50", "bert", "chain-10000"]
GROWTH = ["chain-10000", "chain-100000", "dense-220", "dense-2200"]
CONVERT = ["-m", "trtprep", "convert", "model", "-o", "bundle"]
EXPORT = [*CONVERT, "--until", "export", "--no-validate"]
_SLIMMED = "slim.onnx"
_TOLERANCE = 1e-3  # of the output's standard deviation
_SECONDS_BETWEEN_LOOKS = 0.05
_TOO_LONG_TO_REPEAT = 40  # seconds


class Cost(NamedTuple):
    cpu: float
    wall: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.cpu:.1f} | {self.wall:.1f} | {self.megabytes:,.0f}"

    def against(self, other: "Cost") -> str:
        """Return how many times more CPU and memory the other takes."""
        return f"{other.cpu / self.cpu:.1f}, {other.megabytes / self.megabytes:.1f}"


class RunFailed(Exception):
    def __init__(self, what: str, output: str) -> None:
        super().__init__(f"{what}:\n{output[-2000:]}")
        self.output = output


def run_once(arguments: list[str], folder: Path) -> Cost:
    """Run Python with these arguments, and return what that cost.

    Memory is the most that the process and its children held together, or that any one of them did.
    """
    if "bundle" in arguments:
        shutil.rmtree(folder / "bundle", ignore_errors=True)
    start = time.monotonic()
    most_together = 0
    with tempfile.TemporaryFile() as log:
        process = psutil.Popen([sys.executable, *arguments], cwd=folder, stdout=log, stderr=subprocess.STDOUT)
        while True:
            ended_pid, status, usage = os.wait4(process.pid, os.WNOHANG)
            if ended_pid:
                break
            with contextlib.suppress(psutil.Error):
                most_together = max(most_together, _bytes_with_children(process))
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        if status:
            log.seek(0)
            raise RunFailed(f"{' '.join(arguments)} failed in {folder}", log.read().decode())
    most_alone = usage.ru_maxrss * 1024
    return Cost(usage.ru_utime + usage.ru_stime, time.monotonic() - start, max(most_together, most_alone) / 1e6)


def _bytes_with_children(process: psutil.Process) -> int:
    # Between its fork and its exec, a child shows its parent's memory as its own. So count each command line once.
    family = {tuple(each.cmdline()): each for each in (*process.children(recursive=True), process)}
    return sum(each.memory_info().rss for each in family.values())


def measure(arguments: list[str], folder: Path, runs: int) -> Cost:
    """Return the median cost of the runs. A slow command runs only once."""
    costs = [run_once(arguments, folder)]
    if costs[0].wall < _TOO_LONG_TO_REPEAT:
        costs += [run_once(arguments, folder) for _ in range(runs - 1)]
    return Cost(
        cpu=statistics.median(cost.cpu for cost in costs),
        wall=statistics.median(cost.wall for cost in costs),
        megabytes=statistics.median(cost.megabytes for cost in costs),
    )


def make(name: str, root: Path) -> Path:
    """Write the model unless it is there already, and return its folder."""
    if not (root / name / "sample.npz").exists():
        run_once([str(Path(__file__).resolve().with_name("benchmark_models.py")), name, name], root)
    return root / name


def describe(folder: Path, file: str, runs: int = 30) -> str:
    """Check the file's answer. Return its nodes, its transposes, and its median milliseconds in ONNX Runtime."""
    command = [sys.executable, __file__, "--describe", str(folder / file), "--runs", str(runs)]
    # A child starts with the peak memory of its parent, which must therefore stay small.
    return subprocess.run([*command, "--folder", folder], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def _print_description(path: Path, folder: Path, runs: int) -> None:
    ops = [node.op_type for node in onnx.load(path, load_external_data=False).graph.node]
    counts = f"{len(ops):,} | {ops.count('Transpose')}"
    if path.name == _SLIMMED and (unknown := [op for op in ops if not onnx.defs.has(op)]):
        print(f"{counts} | invalid: {unknown[0]}")
        return
    sample = np.load(folder / "sample.npz")
    session = onnxruntime.InferenceSession(path)
    feeds = {session.get_inputs()[0].name: sample["input"]}
    want = sample["output"]
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        (got,) = session.run(None, feeds)
        times.append(time.perf_counter() - start)
    error = np.abs(got - want).max()
    if np.isnan(error) or error > _TOLERANCE * want.std():
        sys.exit(f"{path} is off by {error:.3g}, where the output varies by {want.std():.3g}")
    print(f"{counts} | {1000 * statistics.median(times):.1f}")


def header(*titles: str) -> None:
    print()
    print(f"| {' | '.join(titles)} |")
    print("|-" * len(titles) + "|")


def compare_costs(names: list[str], root: Path, runs: int, peer_runs: int) -> None:
    header("Model", "Command", "CPU s", "Wall s", "Peak MB", "Times less CPU, memory")
    print(f"| | `import tensorflow`, the floor | {measure(['-c', 'import tensorflow'], root, runs)} | |", flush=True)
    for name in names:
        folder = make(name, root)
        if (folder / "model").is_dir():
            source = ["--saved-model", "model"]
        else:
            source = ["--graphdef", "model", "--inputs", "x:0", "--outputs", "y:0"]
        peer = measure(["-m", "tf2onnx.convert", *source, "--opset", "17", "--output", "peer.onnx"], folder, peer_runs)
        print(f"| {name} | tf2onnx | {peer} | |", flush=True)
        for title, arguments in (("export alone", EXPORT), ("default run", CONVERT)):
            cost = measure(arguments, folder, runs)
            print(f"| | trtprep, {title} | {cost} | {cost.against(peer)} |", flush=True)
            describe(folder, "bundle/model.onnx", runs=1)  # only to check the answer


def compare_on_tflite(files: list[Path], root: Path, runs: int) -> None:
    """Print the CPU seconds that each takes to export. The commands take turns, since a machine's speed drifts."""
    header("File", "tf2onnx", "trtprep, export alone", "trtprep, export and validation")
    peer = ["-m", "tf2onnx.convert", "--tflite", "model.tflite", "--opset", "17", "--output", "peer.onnx"]
    validated = ["-m", "trtprep", "convert", "model.tflite", "-o", "bundle", "--until", "export"]
    for path in files:
        shutil.copyfile(path, root / "model.tflite")
        turns = [[_cpu(each, root) for each in (peer, [*validated, "--no-validate"], validated)] for _ in range(runs)]
        medians = [f"{statistics.median(times):.1f}".replace("inf", "fails") for times in zip(*turns)]
        print(f"| {path} | {' | '.join(medians)} |", flush=True)


def _cpu(arguments: list[str], folder: Path) -> float:
    try:
        return run_once(arguments, folder).cpu
    except RunFailed:
        return math.inf


def compare_graphs(names: list[str], root: Path) -> None:
    """Print a table of the ONNX files that `compare_costs` left."""
    header("Model", "trtprep: nodes", "Transposes", "ms", "tf2onnx and onnxslim: nodes", "Transposes", "ms")
    for name in names:
        run_once(["-m", "onnxslim", "peer.onnx", _SLIMMED], root / name)
        ours = describe(root / name, "bundle/model.onnx")
        theirs = describe(root / name, _SLIMMED)
        print(f"| {name} | {ours} | {theirs} |", flush=True)


def alone(names: list[str], root: Path, runs: int, flags: list[str]) -> None:
    """Print a table of trtprep's costs and graphs, without tf2onnx."""
    header("Model", "CPU s", "Wall s", "Peak MB", "Nodes", "Transposes", "ms")
    for name in names:
        folder = make(name, root)
        cost = measure([*CONVERT, *flags], folder, runs)
        print(f"| {name} | {cost} | {describe(folder, 'bundle/model.onnx', runs=3)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", help="as scripts/benchmark_models.py names them")
    add("--growth", action="store_true", help="no peer: export and validate at ten times the nodes and the weights")
    add("--alone", action="store_true", help="no peer: only the default run")
    add("--tflite", type=Path, nargs="+", metavar="FILE", help="compare the time to export these files instead")
    add("--runs", type=int, default=3, help="the tables show the median of these")
    add("--peer-runs", type=int, default=1)
    add("--folder", type=Path, help="keep the models here, and use them again")
    add("--describe", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.describe:
        _print_description(given.describe, given.folder, given.runs)
        return
    # The peer was compiled as it was installed. A clone is not, where Python is told to write no bytecode.
    compileall.compile_dir(Path(__file__).resolve().parents[1] / "trtprep", quiet=1)
    with tempfile.TemporaryDirectory() as scratch:
        root = (given.folder or Path(scratch)).resolve()
        root.mkdir(exist_ok=True)
        if given.tflite:
            compare_on_tflite(given.tflite, root, given.runs)
        elif given.growth:
            alone(given.models or GROWTH, root, given.runs, ["--until", "export"])
        elif given.alone:
            alone(given.models or GROWTH, root, given.runs, [])
        else:
            compare_costs(given.models or MODELS, root, given.runs, given.peer_runs)
            compare_graphs(given.models or MODELS, root)


if __name__ == "__main__":
    main()
