"""`trtprep bench`."""

from __future__ import annotations

import argparse
import dataclasses
import json
from pathlib import Path

from trtprep.cli.arguments import Commands, add_command
from trtprep.cli.console import working
from trtprep.commands.bench import Benchmark, Timing, bench
from trtprep.options.shapes import format_shape
from trtprep.report.terminal import print_table, printable


def add_parser(commands: Commands) -> None:
    add = add_command(commands, "bench", "time a bundle's engine", run).add_argument
    add("folder", metavar="DIR", type=Path, help="the bundle")
    add("--batch", type=int, metavar="N", help="default: the size that the engine is tuned for")
    add("--runs", type=int, default=200, metavar="N", help="timed runs; default: 200")
    add("--warm-up", type=float, default=1.0, metavar="SECONDS", help="untimed runs before those; default: 1")


def run(arguments: argparse.Namespace) -> None:
    with working(arguments.verbose) as progress:
        progress("timing the engine")
        results = bench(arguments.folder, arguments.batch, arguments.runs, arguments.warm_up)
    if arguments.json:
        first, *further = map(dataclasses.asdict, results)
        print(json.dumps(first | {"further_profiles": further}, indent=1))
        return
    for result in results:
        _print_result(result, names_profile=len(results) > 1 or result.profile > 0)


def _print_result(result: Benchmark, names_profile: bool) -> None:
    profile = f"profile {result.profile}, " if names_profile else ""
    shapes = ", ".join(f"{name} {format_shape(shape)}" for name, shape in result.shapes.items())
    print(printable(f"{result.gpu}, {profile}{result.runs} runs of {shapes}"))
    timings = {
        "engine alone": result.engine,
        "with copies": result.with_copies,
        "with GPU arrays": result.with_gpu_arrays,
        "CUDA graph alone": result.cuda_graph,
        "CUDA graph with GPU arrays": result.cuda_graph_with_gpu_arrays,
    }
    rows = [_row(title, timing) for title, timing in timings.items() if timing]
    print_table(("", "p50 ms", "p90 ms", "p99 ms", "mean ms", "rows/s"), rows)
    if result.why_no_cuda_graph:
        print(printable(f"No CUDA graph was timed: {result.why_no_cuda_graph}."))


def _row(title: str, timing: Timing) -> list[str]:
    times = (timing.p50_ms, timing.p90_ms, timing.p99_ms, timing.mean_ms)
    return [title, *(f"{each:.3f}" for each in times), f"{timing.rows_per_second:,.0f}"]
