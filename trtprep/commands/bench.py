"""Time an engine with CUDA events."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trtprep.bundle.arrays import Arrays, Golden, read_constants, read_golden
from trtprep.bundle.manifest import Manifest, read_manifest
from trtprep.engine.cuda import Cuda
from trtprep.engine.loading import loaded
from trtprep.engine.narrowing import batch_axes, with_batch
from trtprep.engine.profiles import Shapes, holds
from trtprep.engine.session import RunOptions, Session
from trtprep.errors import ConversionError, InputError
from trtprep.options.profile import Profile
from trtprep.options.shapes import Range

_MOST_WARM_UP_SECONDS = 3600


@dataclass
class Timing:
    p50_ms: float
    p90_ms: float
    p99_ms: float
    mean_ms: float
    rows_per_second: float

    @classmethod
    def of(cls, milliseconds: Sequence[float], rows: int) -> Timing:
        p50, p90, p99 = np.percentile(milliseconds, [50, 90, 99]).tolist()
        mean = float(np.mean(milliseconds))
        return cls(p50, p90, p99, mean, rows_per_second=1000 * rows / mean)


@dataclass
class Benchmark:
    """The result for one profile, as `bench --json` prints it."""

    gpu: str
    profile: int
    shapes: dict[str, list[int]]
    runs: int
    engine: Timing
    with_copies: Timing  # of the inputs to the GPU, and of the outputs back
    with_gpu_arrays: Timing  # with the copies within the GPU that feeds and outputs on the GPU take
    cuda_graph: Timing | None = None  # the engine alone, replayed
    cuda_graph_with_gpu_arrays: Timing | None = None
    why_no_cuda_graph: str | None = None


@dataclass
class _Timer:
    """Times steps on a GPU's stream."""

    rows: int
    runs: int
    warm_up_seconds: float

    def __call__(self, gpu: Cuda, *steps: Callable[[], object]) -> Timing:
        def once() -> float:
            gpu.start_timer()
            for step in steps:
                step()
            gpu.stop_timer()
            gpu.synchronise()
            return gpu.timed_milliseconds()

        once()  # the first run loads, and on RTX compiles, the kernels
        end = time.monotonic() + self.warm_up_seconds
        while time.monotonic() < end:
            once()
        return Timing.of([once() for _ in range(self.runs)], self.rows)


class _Case(NamedTuple):
    """What to time."""

    profile: int
    feeds: Arrays
    timer: _Timer


def bench(folder: Path, batch: int | None, runs: int, warm_up_seconds: float) -> list[Benchmark]:
    """Time each profile's tuned shapes, on the golden inputs repeated to fill them, or else on zeros.

    With `batch`, only the profiles that hold it are timed.
    """
    manifest = read_manifest(folder)
    if runs < 1 or not 0 <= warm_up_seconds < _MOST_WARM_UP_SECONDS:
        raise InputError(
            "--runs must be 1 or more, and --warm-up a number of seconds.", "Leave them out for the defaults."
        )
    constants, samples = read_constants(folder, manifest), read_golden(folder, manifest)
    if batch is not None and not (batch_axes(manifest) and batch > 0):
        raise InputError(f"--batch {batch} does not fit this engine.", "It needs a positive size, and an open batch.")
    # Without waiting, TensorRT-RTX's stopgap kernels would be timed.
    with loaded(folder, manifest, RunOptions(waits_for_kernels=True)) as session:
        cases = []
        for number, shapes in _shapes_to_time(session.profiles, manifest, batch).items():
            feeds = _feeds(shapes, constants, samples, session.profiles[number])
            cases.append(_Case(number, feeds, _Timer(_rows(feeds, manifest), runs, warm_up_seconds)))
        results = [_time(session, case) for case in cases]
    try:
        # Loaded again, since TensorRT-RTX is told about graphs before its context is made.
        with loaded(folder, manifest, RunOptions(waits_for_kernels=True, cuda_graph=True)) as session:
            for result, case in zip(results, cases):
                _add_graph_timings(result, session, case)
    except ConversionError as error:  # the other figures still hold
        for result in results:
            if not result.cuda_graph:
                result.why_no_cuda_graph = error.cause.rstrip(".")
    return results


def _shapes_to_time(profiles: list[Profile], manifest: Manifest, batch: int | None) -> dict[int, Shapes]:
    """Return the shapes for each profile, by its number."""
    asked = profiles if batch is None else [with_batch(manifest, profile, Range.of(batch)) for profile in profiles]
    tuned = [{name: tuple(shape) for name, shape in profile.shapes("opt").items()} for profile in asked]
    fitting: dict[int, Shapes] = {number: each for number, each in enumerate(tuned) if holds(profiles[number], each)}
    if not fitting:
        axis = batch_axes(manifest)[0]
        taken = " or ".join(dict.fromkeys(str(profile.ranges[axis.input][axis.position]) for profile in profiles))
        raise InputError(f"--batch {batch}: the engine takes batches of {taken}.", "Build it again with that --batch.")
    return fitting


def _feeds(shapes: Shapes, constants: Arrays, samples: list[Golden], profile: Profile) -> Arrays:
    """Fill the shapes from a sample that the profile holds, or else from the first."""
    held = [sample for sample in samples if holds(profile, sample.shapes)]
    stored = (held or samples)[0].feeds if samples else constants
    return {name: np.resize(stored.get(name, 0), shape) for name, shape in shapes.items()}


def _rows(feeds: Arrays, manifest: Manifest) -> int:
    if axes := batch_axes(manifest):
        return feeds[axes[0].input].shape[axes[0].position]
    first = next(iter(feeds.values()))
    return len(first) if first.ndim else 1


def _time(session: Session, case: _Case) -> Benchmark:
    gpu, timer = session.gpu, case.timer
    session.prepare(case.feeds, stored={}, profile=case.profile)
    session.upload()
    return Benchmark(
        gpu.name,
        profile=case.profile,
        shapes={name: list(array.shape) for name, array in case.feeds.items()},
        runs=timer.runs,
        engine=timer(gpu, session.launch),
        with_copies=timer(gpu, session.upload, session.launch, session.download),
        with_gpu_arrays=_time_with_gpu_arrays(session, case),
    )


def _time_with_gpu_arrays(session: Session, case: _Case) -> Timing:
    """Time what the input buffers hold now, fed as GPU arrays, with GPU arrays coming back."""
    feeds = {name: session.pool.copy_of(buffer) for name, buffer in session.inputs.items()}
    session.prepare(feeds, stored={}, profile=case.profile)
    return case.timer(session.gpu, session.upload, session.launch, session.copy_outputs)


def _add_graph_timings(result: Benchmark, session: Session, case: _Case) -> None:
    session.prepare(case.feeds, stored={}, profile=case.profile)
    session.upload()
    for _ in range(2):  # an ordinary run, and the one that is captured
        session.launch()
        session.gpu.synchronise()
    result.why_no_cuda_graph = session.launcher.why_no_graph
    if not result.why_no_cuda_graph:
        result.cuda_graph = case.timer(session.gpu, session.launch)
        result.cuda_graph_with_gpu_arrays = _time_with_gpu_arrays(session, case)
