"""Export a Keras ResNet50 SavedModel with trtprep and with tf2onnx, each as a whole process, and compare the cost."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

MAKE_MODEL = "import keras; keras.applications.ResNet50(weights=None).export('resnet50')"
CONVERT = ["-m", "trtprep", "convert", "resnet50", "-o", "bundle"]
COMMANDS = {
    "import tensorflow": ["-c", "import tensorflow"],
    "trtprep, export alone": [*CONVERT, "--until", "export", "--no-validate"],
    "trtprep, validated engine": CONVERT,
    "tf2onnx, export alone": [
        "-m",
        "tf2onnx.convert",
        "--saved-model",
        "resnet50",
        "--opset",
        "17",
        "--output",
        "a.onnx",
    ],
}


def measure(arguments: list[str], folder: str) -> tuple[float, float, float]:
    """Return CPU seconds with children, wall seconds, and the peak memory in MB of the largest process."""
    start = time.monotonic()
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen([sys.executable, *arguments], cwd=folder, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(f"{' '.join(arguments)} failed:\n{log.read().decode()[-2000:]}")
    return usage.ru_utime + usage.ru_stime, time.monotonic() - start, usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="the table shows the median of these")
    runs = parser.parse_args().runs
    with tempfile.TemporaryDirectory() as folder:
        measure(["-c", MAKE_MODEL], folder)
        print("| Command | CPU s | Wall s | Peak MB |\n|-|-|-|-|")
        for title, arguments in COMMANDS.items():
            cpu, wall, memory = map(statistics.median, zip(*(measure(arguments, folder) for _ in range(runs))))
            print(f"| {title} | {cpu:.1f} | {wall:.1f} | {memory:.0f} |", flush=True)


if __name__ == "__main__":
    main()
