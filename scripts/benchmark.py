"""Convert models with trtprep and with tf2onnx, each as a whole process, and compare the cost and the graphs."""

import argparse
import compileall
import contextlib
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
_SECONDS_BETWEEN_LOOKS = 0.05
_TOO_LONG_TO_REPEAT = 40  # seconds


class Cost(NamedTuple):
    cpu: float
    wall: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.cpu:.1f} | {self.wall:.1f} | {self.megabytes:,.0f}"

    def against(self, other: "Cost") -> str:
        return f"{other.cpu / self.cpu:.1f}, {other.megabytes / self.megabytes:.1f}"


def run_once(arguments: list[str], folder: Path) -> Cost:
    """Memory is the most that the process and its children held together, or that any one of them did."""
    if "bundle" in arguments:
        shutil.rmtree(folder / "bundle", ignore_errors=True)
    start, together = time.monotonic(), 0
    with tempfile.TemporaryFile() as log:
        process = psutil.Popen([sys.executable, *arguments], cwd=folder, stdout=log, stderr=subprocess.STDOUT)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            with contextlib.suppress(psutil.Error):
                # Between its fork and its exec, a child shows its parent's memory as its own.
                family = {tuple(each.cmdline()): each for each in (*process.children(recursive=True), process)}
                together = max(together, sum(each.memory_info().rss for each in family.values()))
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        _, status, usage = ended
        if status:
            log.seek(0)
            sys.exit(f"{' '.join(arguments)} failed in {folder}:\n{log.read().decode()[-2000:]}")
    return Cost(usage.ru_utime + usage.ru_stime, time.monotonic() - start, max(together, usage.ru_maxrss * 1024) / 1e6)


def measure(arguments: list[str], folder: Path, runs: int) -> Cost:
    costs = [run_once(arguments, folder)]
    costs += [run_once(arguments, folder) for _ in range(runs - 1 if costs[0].wall < _TOO_LONG_TO_REPEAT else 0)]
    return Cost(*map(statistics.median, zip(*costs)))


def make(name: str, root: Path) -> Path:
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
    sample, session, times = np.load(folder / "sample.npz"), onnxruntime.InferenceSession(path), []
    feeds, want = {session.get_inputs()[0].name: sample["input"]}, sample["output"]
    for _ in range(runs):
        start = time.perf_counter()
        (got,) = session.run(None, feeds)
        times.append(time.perf_counter() - start)
    if not np.abs(got - want).max() <= 1e-3 * want.std():
        sys.exit(f"{path} is off by {np.abs(got - want).max():.3g}, where the output varies by {want.std():.3g}")
    print(f"{counts} | {1000 * statistics.median(times):.1f}")


def header(*titles: str) -> None:
    print(f"\n| {' | '.join(titles)} |\n{'|-' * len(titles)}|")


def compare(names: list[str], root: Path, runs: int, peer_runs: int) -> None:
    header("Model", "Command", "CPU s", "Wall s", "Peak MB", "Times less CPU, memory")
    print(f"| | `import tensorflow`, the floor | {measure(['-c', 'import tensorflow'], root, runs)} | |", flush=True)
    for name in names:
        folder = make(name, root)
        source = ["--graphdef", "model", "--inputs", "x:0", "--outputs", "y:0"]
        source = ["--saved-model", "model"] if (folder / "model").is_dir() else source
        peer = measure(["-m", "tf2onnx.convert", *source, "--opset", "17", "--output", "peer.onnx"], folder, peer_runs)
        print(f"| {name} | tf2onnx | {peer} | |", flush=True)
        for title, arguments in (("export alone", EXPORT), ("default run", CONVERT)):
            cost = measure(arguments, folder, runs)
            print(f"| | trtprep, {title} | {cost} | {cost.against(peer)} |", flush=True)
            describe(folder, "bundle/model.onnx", runs=1)
    header("Model", "trtprep: nodes", "Transposes", "ms", "tf2onnx and onnxslim: nodes", "Transposes", "ms")
    for name in names:
        run_once(["-m", "onnxslim", "peer.onnx", _SLIMMED], root / name)
        ours, theirs = (describe(root / name, file) for file in ("bundle/model.onnx", _SLIMMED))
        print(f"| {name} | {ours} | {theirs} |", flush=True)


def alone(names: list[str], root: Path, runs: int, flags: list[str]) -> None:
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
        (root := (given.folder or Path(scratch)).resolve()).mkdir(exist_ok=True)
        if given.growth or given.alone:
            alone(given.models or GROWTH, root, given.runs, ["--until", "export"] * given.growth)
        else:
            compare(given.models or MODELS, root, given.runs, given.peer_runs)


if __name__ == "__main__":
    main()
