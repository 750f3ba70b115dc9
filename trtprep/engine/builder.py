"""Build an engine from an ONNX file."""

from __future__ import annotations

import bisect
import dataclasses
import os
from pathlib import Path

from trtprep.bundle.manifest import Manifest
from trtprep.engine.builder_records import Answer, Failure, Message, OnnxNode, Request
from trtprep.engine.child import run_child
from trtprep.engine.failures import explain, first_cause, refuse_changed_model
from trtprep.options.build_settings import Settings
from trtprep.options.profile import Profile
from trtprep.report.model import Stage
from trtprep.report.progress import Progress, no_progress


@dataclasses.dataclass
class Job:
    """One engine to build. `settings` and `profiles` may differ from the manifest's, in `trtprep build`."""

    library: str
    onnx: Path
    engine: Path
    manifest: Manifest
    settings: Settings
    profiles: list[Profile]
    timing_cache: Path | None = None


def build_engine(job: Job, stage: Stage, progress: Progress = no_progress) -> str:
    """Write the engine, and return the version of TensorRT that built it."""
    request = _request_for(job)
    answer = run_child(request, progress)
    if answer.failure is Failure.WRITE:
        raise OSError(answer.errno, os.strerror(answer.errno), answer.path)
    if answer.failure in (Failure.BUILD, Failure.CRASH):
        cause = first_cause(answer.errors)
        if not cause.node:
            progress("looking for the node that TensorRT fails on")
            answer.errors = [Message.about(_bisect_network(request, answer), cause.text)]
    if answer.failure:
        raise explain(answer)
    refuse_changed_model(answer.warnings)
    for text in answer.notices:
        stage.notice(text)
    return answer.version


def _request_for(job: Job) -> Request:
    precision = job.manifest.precision
    if precision == "fp32" and job.manifest.is_half:
        precision = "fp16"
    return Request(
        library=job.library,
        onnx=str(job.onnx),
        engine=str(job.engine),
        profiles=[profile.to_stored() for profile in job.profiles],
        precision=precision,
        allows_fp16=job.manifest.allows_fp16 or job.manifest.is_half,
        fp32_nodes=job.manifest.fp32_nodes,
        timing_cache=str(job.timing_cache) if job.timing_cache else None,
        **dataclasses.asdict(job.settings),
    )


def _bisect_network(request: Request, failed: Answer) -> OnnxNode | None:
    """Return the first node such that building the network up to it fails in the same way as the whole."""
    nodes = failed.nodes

    def fails_up_to(last: int) -> bool:
        names = [node.name for node in nodes[: last + 1]]
        partial = dataclasses.replace(request, only_nodes=names, timing_cache=None)
        return run_child(partial).failure is failed.failure

    first = bisect.bisect_left(range(len(nodes)), True, key=fails_up_to)
    # If even the first node fails, the fault is not the model's.
    return nodes[first] if 0 < first < len(nodes) else None
