"""Take the steps of a conversion until a check fails, and then look for the first tensor that differs."""

from __future__ import annotations

from trtprep.commands.debug.mismatch import locate_mismatch, tensors_in_graph, tensors_in_onnx
from trtprep.commands.debug.model import Diagnosis, Mismatch
from trtprep.commands.steps.export import check_exported, export
from trtprep.commands.steps.freeze import check_frozen, run_source
from trtprep.commands.steps.rewrite import check_rewritten, rewrite
from trtprep.commands.steps.run import Run
from trtprep.errors import TrtprepError
from trtprep.freeze.frozen import Frozen
from trtprep.report.model import Check, Stage
from trtprep.report.terminal import verdict
from trtprep.validate.ties import ties_in_graph, ties_in_onnx


def compare_stages(frozen: Frozen, run: Run, result: Diagnosis) -> None:
    """Add a check for each stage to `result`, and the mismatch if one fails."""
    validator = None
    exported = None
    try:
        stage = run.report.stage("freeze")
        validator = run_source(frozen, run)
        graph = check_frozen(frozen, validator, run)
        result.checks.append(_summary(stage))

        stage = run.report.stage("rewrite")
        graph = check_rewritten(rewrite(graph, run), run)
        result.checks.append(_summary(stage))

        stage = run.report.stage("export")
        exported = export(graph, run)
        check_exported(exported, graph, run)
        result.checks.append(_summary(stage))
    except TrtprepError as error:
        failed = [check for check in stage.checks if check.status == "failed"]
        if not failed:
            detail = f"not compared: {error.cause} {error.remedy}".rstrip(". ")
            result.checks.append(Check(stage.name, "output", "unverified", detail))
            return
        result.checks.append(Check(stage.name, "output", "failed", error.cause.rstrip(".")))
        # If only the expected outputs in --data differ, the conversion is not at fault.
        if validator and any(check.kind != "expected" for check in failed):
            run.progress("looking for the first tensor that differs")
            model, samples = frozen.model, validator.oracle.samples
            if exported:
                readable = tensors_in_onnx(exported, model, samples)
                ties = ties_in_onnx(model, exported.path, exported.onnx.counterparts)
            else:
                readable = tensors_in_graph(model, samples, run.options.timeout)
                ties = ties_in_graph(model, run.options.timeout)
            result.mismatch = Mismatch(stage.name, error.cause)
            locate_mismatch(readable, ties, validator, result.mismatch)


def _summary(stage: Stage) -> Check:
    stage.settle(seconds=0)
    return Check(stage.name, "output", stage.status, verdict(stage))
