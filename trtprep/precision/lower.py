"""Bring an exported model to the precision that was asked for."""

from __future__ import annotations

import dataclasses
import tempfile
from pathlib import Path

import onnx

from trtprep.errors import ConversionError, InputError
from trtprep.export.exported import Exported
from trtprep.export.onnx_graph import to_onnx_graph
from trtprep.freeze.frozen import Frozen
from trtprep.graph.model import Model
from trtprep.graph.names import source_name
from trtprep.options.table import Options
from trtprep.passes.lowerings.trained_ranges import is_quantisation_aware, keep_trained_ranges
from trtprep.passes.refusals import Refusals
from trtprep.precision.attention import with_fusable_attention
from trtprep.precision.detectors import cut_at, expose_judged
from trtprep.precision.exclusions import is_named
from trtprep.precision.half_search import search_half
from trtprep.precision.int8.search import search_int8
from trtprep.precision.judge import Judge
from trtprep.precision.ranges import HEAVY
from trtprep.precision.rows import check_rows, divided
from trtprep.precision.runs import tensor_types
from trtprep.precision.store import Store
from trtprep.precision.subject import Lowered, Subject
from trtprep.precision.summary import golden_costs, report_detections, report_result, report_rows, report_target
from trtprep.precision.trial import Trial, make_trial
from trtprep.report.model import Report, Stage
from trtprep.report.progress import Progress
from trtprep.validate.compare import Tolerance
from trtprep.validate.data import Given
from trtprep.validate.validator import Validator

_SHARE_FOR_ATTENTION = 0.02  # of the tolerance, for a change that should cost nothing


def lower_precision(
    exported: Exported,
    frozen: Frozen,
    validator: Validator | None,
    options: Options,
    report: Report,
    progress: Progress,
) -> Exported:
    """Replace the model's FP32 file by one in `options.precision`, unless no layer would gain from it."""
    model, stage, precision = frozen.model, report.stage("export"), options.precision
    is_trained = (precision == "int8" or frozen.source.is_full_integer) and is_quantisation_aware(model)
    given = validator.given if validator else Given(None, None)
    rows = divided(given, precision)
    row_checks = check_rows(model, rows, given, precision)
    if is_trained:
        exported = _with_trained_ranges(exported, model, options, stage)
    trial = make_trial(frozen, exported, validator, rows, options)
    with tempfile.TemporaryDirectory(dir=exported.path.parent) as folder:
        subject = _opened(exported.path, trial, Store(Path(folder)), options, progress)
        if precision == "int8":
            lowered = search_int8(subject, exported.onnx.source_ops, is_trained)
        else:
            lowered = search_half(subject)
        if lowered is None or not _serves(lowered, subject):
            title = precision.upper()
            stage.notice(f"Outside loops, this model has no layer that {title} would serve, so it stays in FP32.")
            if validator and is_trained:
                _add_to_spread(subject.model, subject, validator, stage)
            return exported
        report_result(lowered, subject, report)
        report_rows(rows, subject, stage)
        stage.checks += row_checks
        report_detections(lowered, subject, stage)
        errors, shares = golden_costs(lowered, subject)
        if validator:
            _add_to_spread(lowered.computed, subject, validator, stage)
        subject.store.save(cut_at(lowered.stored.model, subject.outputs), exported.path)
    allows_fp16 = precision == "int8" and bool(lowered.in_half)
    fp32_nodes = _pinned(lowered, subject) if lowered.in_half else []
    report_target(fp32_nodes, options, stage)
    return dataclasses.replace(
        exported,
        precision=precision,
        allows_fp16=allows_fp16,
        fp32_nodes=fp32_nodes,
        golden_errors=errors,
        golden_shares=shares,
    )


def _add_to_spread(result: onnx.ModelProto, subject: Subject, validator: Validator, stage: Stage) -> None:
    """A full-integer model was judged without its own rounding. Measure how far the result is from the source too."""
    if not (spread := validator.spread):
        return
    judge, stored = subject.judge, subject.trial.calibration.stored
    answers = judge.answers(subject.model, [{**stored, **sample.feeds} for sample in spread.samples], subject.outputs)
    runs = [gots for _, gots in judge.results(result, answers)]
    spread.add({name: [each[name] for each in runs] for name in subject.outputs})
    stage.notice(f"In {subject.options.precision.upper()}, {spread.distances()}.")


def _opened(path: Path, trial: Trial, store: Store, options: Options, progress: Progress) -> Subject:
    progress(f"preparing for {options.precision.upper()}")
    model = onnx.load(path, load_external_data=False)
    outputs = [each.name for each in model.graph.output]
    judged = expose_judged(model, trial)
    model = store.take(model, path.parent)
    judge = Judge(model, judged, trial, Tolerance(options.rtol, options.atol), options.precision, store)
    fusable = with_fusable_attention(model, store)
    if fusable and judge.leaves_room(fusable, _SHARE_FOR_ATTENTION):
        model = fusable
    return Subject(model, outputs, judged, _excluded(model, options), trial, judge, store, options, progress)


def _excluded(model: onnx.ModelProto, options: Options) -> set[str]:
    """Return the source's nodes that --exclude-layer names. A name is never ignored, even if rewrites removed it."""
    nodes = [node for node in model.graph.node if options.precision == "fp16" or node.op_type in HEAVY]
    names = {source_name(node.name) for node in nodes}
    excluded: set[str] = set()
    for pattern in options.excluded_layers:
        if not (found := {name for name in names if is_named(name, pattern)}):
            raise InputError(
                f"--exclude-layer: '{pattern}' is inside a loop, or was merged into another layer.",
                "Run once without it: report.html lists the layers by the names that they then have.",
            )
        excluded |= found
    return excluded


def _serves(lowered: Lowered, subject: Subject) -> bool:
    """Is anything lowered? Raise an error if there are layers that would gain, and none may be."""
    heavy = {name for name, op in subject.own_nodes().items() if op in HEAVY}
    is_int8 = subject.options.precision == "int8"
    chosen, left_out = (lowered.in_int8, lowered.out_of_int8) if is_int8 else (lowered.in_half, lowered.in_fp32)
    if heavy.isdisjoint(chosen) and not heavy.isdisjoint(left_out):
        title = subject.options.precision.upper()
        but_excluded = ", besides those that --exclude-layer names," if subject.excluded else ""
        within = "the metric's limit" if subject.trial.metric else "the tolerance"
        how = "`metric_drop`" if subject.trial.metric else "--rtol and --atol"
        raise ConversionError(
            f"no convolution or matrix product of this model{but_excluded} can run in {title} within {within}.",
            f"Use a higher --precision, or say with {how} what error is acceptable.",
        )
    return bool(chosen)


def _pinned(lowered: Lowered, subject: Subject) -> list[str]:
    """Return the nodes in FP32 that give floats. TensorRT can't pin a comparison or an arg-max, nor an INT8 layer."""
    types = tensor_types(subject.model)
    kept = [node for node in subject.model.graph.node if node.name in lowered.in_fp32]
    with_floats = [node for node in kept if all(types.get(each) == onnx.TensorProto.FLOAT for each in node.output)]
    return [node.name for node in with_floats if node.name not in lowered.in_int8]


def _with_trained_ranges(exported: Exported, model: Model, options: Options, stage: Stage) -> Exported:
    """Export a quantisation-aware model again, with its fake quantisation as Q/DQ nodes or clips."""
    if options.onnx_edits:
        raise InputError("`onnx_edits` can't be used with a model's trained INT8 ranges.", "Use a rewrite.")
    again = Stage("export")  # all but one of its changes are in the report already
    onnx = to_onnx_graph(model, list(exported.onnx.inner_names), Refusals(), options, again)
    if onnx.inner_names:
        onnx.write_with_inner(exported.path_with_inner)
    onnx.write(exported.path, again)
    stage.changes += [change for change in again.changes if change.rewrite == keep_trained_ranges.name]
    return dataclasses.replace(exported, onnx=onnx)
