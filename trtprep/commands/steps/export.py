"""The third stage: from a checked graph to a checked model.onnx."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

from trtprep.bundle import files
from trtprep.commands.steps.freeze import describe
from trtprep.commands.steps.results import CheckedExport, CheckedGraph
from trtprep.commands.steps.run import Run
from trtprep.export.blockers import Blocked, Blocker, explain
from trtprep.export.exported import Exported
from trtprep.export.onnx_graph import OnnxGraph, to_onnx_graph
from trtprep.export.opsets import asked_opset
from trtprep.export.parser_fit import check_finished
from trtprep.export.user_edits import edit_onnx
from trtprep.freeze.batch_range import leads_with_batch
from trtprep.freeze.host_ops import refuse_host_ops
from trtprep.freeze.input_shapes import require_sizes
from trtprep.graph.ir import Value
from trtprep.options.readers import UserFunction, function_name
from trtprep.passes.lowerings.size_rounding import rounds_the_batch_size
from trtprep.passes.lowerings.trained_ranges import is_quantisation_aware
from trtprep.report.model import Check, Tensor
from trtprep.validate.probes import before_suppression, detection_outputs, hidden_tensors, shielded_tensors


def map_to_onnx(graph: CheckedGraph, inner: Sequence[Value], run: Run) -> OnnxGraph:
    """Make the FP32 graph for the target, with `inner` as further outputs. Nothing is written."""
    options = run.options
    refuse_host_ops(graph.model, for_engine=True)
    require_sizes(graph.model)
    in_fp32 = dataclasses.replace(options, precision="fp32", opset=asked_opset(options))
    with _blockers_reported(run):
        onnx = to_onnx_graph(graph.model, inner, graph.refusals, in_fp32, run.report.stage("export"))
    # TensorRT-RTX is the default target, so an export that stops here may be meant for another runtime.
    may_be_for_another_runtime = options.target.version is None and not options.reaches("build")
    if onnx.unbuildable and not may_be_for_another_runtime:
        rankless = [blocker for name, blocker in onnx.if_rankless.items() if onnx.shapes[name] is None]
        raise blocked_error(rankless or onnx.unbuildable, run)
    return onnx


def export(graph: CheckedGraph, run: Run) -> Exported:
    """Write model.onnx in FP32."""
    run.progress("exporting to ONNX")
    onnx = map_to_onnx(graph, _inner_tensors(graph, run), run)
    exported = Exported(run.folder / files.ONNX, run.folder / "with-inner.onnx", onnx)
    if onnx.inner_names:
        onnx.write_with_inner(exported.path_with_inner)
    with _blockers_reported(run):
        ops = onnx.write(exported.path, run.report.stage("export"))
    _describe_file(graph, onnx, ops, run)
    return exported


def check_exported(exported: Exported, graph: CheckedGraph, run: Run) -> CheckedExport:
    """Check the FP32 file. Then make the user's ONNX edits and lower the precision, checking after each."""
    model, options, stage = graph.model, run.options, run.report.stage("export")
    if graph.validator:
        run.progress("checking the ONNX model")
        names, held = exported.onnx.inner_names, exported.onnx.counterparts
        graph.validator.check_onnx(model, exported.path, exported.path_with_inner, names, held, stage)
    for edit in options.onnx_edits:
        _edit_and_check(edit, exported, graph, run)
    for node in model.plugins():
        detail = f"the plugin {node.attrs['plugin']} runs only in TensorRT, so its stand-in's results were used"
        stage.checks.append(Check(node.name, "output", "unverified", detail))
    if options.precision != "fp32":
        from trtprep.precision.lower import lower_precision  # most runs need none of it

        exported = lower_precision(exported, graph.frozen, graph.validator, options, run.report, run.progress)
    if warning := graph.validator and graph.validator.spread and graph.validator.spread.warning():
        stage.notice(warning)
    if graph.frozen.source.is_full_integer:
        if options.precision == "fp32":
            stage.notice(
                "This is a full-integer model. In FP32 the engine follows its rounding in floats, which is closest to "
                "TFLite's answers but not fast. --precision int8 uses its trained ranges, and needs no --data."
            )
    elif options.precision != "int8" and is_quantisation_aware(model):
        stage.notice(
            "This model was trained for INT8. Without --precision int8 its fake quantisation is computed in floats, "
            "which costs time and gains nothing."
        )
    with _blockers_reported(run):
        check_finished(exported.path, options.target, options.dla is not None, stage)
    if exported.onnx.unbuildable:
        _warn_unbuildable(exported.onnx.unbuildable, run)
    needs_its_batch_range = exported.onnx.relies_on_profile or rounds_the_batch_size(model)
    return CheckedExport(exported, detection_outputs(model), leads_with_batch(model), needs_its_batch_range)


def blocked_error(blockers: Sequence[Blocker], run: Run) -> Blocked:
    """List these nodes in the report, and return their error. It proposes flags if the same ones serve them all."""
    run.report.stage("export").checks += [
        Check(name, "structure", "failed", f"{op}: {why.reason}. {why.remedy}") for name, op, why in blockers
    ]
    why = blockers[0].why
    if why.options and all(each.why is why for each in blockers):
        return Blocked(blockers, why.remedy, why.options)
    return Blocked(blockers)


@contextlib.contextmanager
def _blockers_reported(run: Run) -> Iterator[None]:
    try:
        yield
    except Blocked as error:
        raise blocked_error(error.blockers, run) from None


def _inner_tensors(graph: CheckedGraph, run: Run) -> list[Value]:
    """Return the tensors that the checks, or the search for a lower precision, read besides the outputs."""
    if graph.validator:
        return list(dict.fromkeys([*shielded_tensors(graph.model), *hidden_tensors(graph.model).values()]))
    return before_suppression(graph.model) if run.options.precision != "fp32" else []


def _describe_file(graph: CheckedGraph, onnx: OnnxGraph, ops: list[str], run: Run) -> None:
    report, stage = run.report, run.report.stage("export")
    describe(graph.model, stage, run)
    report.outputs = [Tensor.of(name, onnx.dtypes[name], onnx.shapes[name]) for name in graph.model.outputs]
    for tensor in report.inputs:
        tensor.dtype = onnx.dtypes[tensor.name]
    stage.nodes = len(ops)
    stage.summary = f"opset {onnx.graph.opset}, {len(ops)} nodes"
    stage.checks.append(
        Check("ONNX checker", "structure", "passed", f"full check; {ops.count('Transpose')} transposes")
    )


def _edit_and_check(edit: UserFunction, exported: Exported, graph: CheckedGraph, run: Run) -> None:
    name, stage = function_name(edit), run.report.stage("export")
    run.progress(f"editing the ONNX model: {name}")
    edited = edit_onnx(exported.path, edit, run.options.target, stage)
    stage.record(name, "changed by an ONNX edit of your own", [])
    stage.nodes = len(edited.node)
    stage.summary = f"opset {exported.onnx.graph.opset}, {stage.nodes} nodes after {name}"
    if graph.validator:
        made = {output for node in edited.node for output in node.output}
        still_there = {value: each for value, each in exported.onnx.inner_names.items() if each in made}
        held = exported.onnx.counterparts
        graph.validator.check_onnx(graph.model, exported.path, exported.path, still_there, held, stage, name)


def _warn_unbuildable(blockers: Sequence[Blocker], run: Run) -> None:
    stage, title = run.report.stage("export"), run.options.target.title
    detail = f"{title} can't build this {files.ONNX}, so it is for other runtimes only"
    stage.checks.append(Check("the target", "structure", "unverified", detail))
    for entry in explain(blockers):
        stage.notice(f"{title} can't build {entry}")
