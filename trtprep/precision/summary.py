"""Say in the report what a lower precision changed, what it costs, and what it leaves open."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from trtprep.bundle.manifest import profile_prefix
from trtprep.errors import listing
from trtprep.export.parser_fit import record_repairs
from trtprep.graph.names import source_name
from trtprep.options.table import Options
from trtprep.precision.ranges import HEAVY
from trtprep.precision.rows import Rows
from trtprep.precision.store import Arrays
from trtprep.precision.subject import Lowered, Subject
from trtprep.report.model import Check, Layer, Report, Stage
from trtprep.validate.detections import Overlap, overlap

_MOST_NOTED = 6  # tensors whose errors are printed


def report_result(lowered: Lowered, subject: Subject, report: Report) -> None:
    stage, precision = report.stage("export"), subject.options.precision
    title = precision.upper()
    report.layers = [_layer(name, op, lowered, precision) for name, op in subject.own_nodes().items() if op in HEAVY]
    count = sum(layer.precision == precision for layer in report.layers)
    in_half = sum(layer.precision == "fp16" for layer in report.layers)
    others = f", and {in_half} in FP16" if precision == "int8" and in_half else ""
    stage.summary += f", {title}"
    stage.notice(f"{count} of {len(report.layers)} convolutions and matrix products run in {title}{others}.")
    for notice in lowered.notices:
        stage.notice(notice)
    if len(subject.model.graph.output) > len(subject.outputs):
        stage.notice(f"{title} is judged on the tensors that NMS reads. What comes after those stays in FP32.")
    if subject.trial.in_branches or any(node.op_type in ("Loop", "If") for node in subject.model.graph.node):
        stage.notice("What is inside loops and branches stays in FP32.")
    in_fp32 = {name: reason for name, reason in lowered.in_fp32.items() if name not in lowered.in_int8}
    _report_kept("keep_out_of_int8", "kept out of INT8", lowered.out_of_int8, stage)
    _report_kept("keep_in_fp32", "kept in FP32", in_fp32, stage)
    _report_checks(lowered.checks, title, stage)
    record_repairs(lowered.stored.repaired, subject.options.target, stage)


def _layer(name: str, op: str, lowered: Lowered, asked: str) -> Layer:
    precision = "int8" if name in lowered.in_int8 else "fp16" if name in lowered.in_half else "fp32"
    reasons = [lowered.out_of_int8.get(name), lowered.in_fp32.get(name)] if precision != asked else []
    if precision != asked and asked == "int8" and not reasons[0]:
        reasons[0] = "it is no layer with trained weights that TensorRT runs in INT8"
    reason = "; ".join(dict.fromkeys(filter(None, reasons)))
    return Layer(source_name(name), op, precision, lowered.sensitivities.get(name), reason)


def _report_kept(kind: str, what: str, reasons: Mapping[str, str], stage: Stage) -> None:
    for name, reason in reasons.items():
        stage.record(kind, f"{what}, since {reason}", [name])
    if reasons:
        names = listing(dict.fromkeys(map(source_name, reasons)), 4)
        stage.notice(f"{what[0].upper()}{what[1:]}, for reasons that report.json gives: {names}.")


def _report_checks(checks: list[Check], title: str, stage: Stage) -> None:
    # A detector has a tensor of scores for each class.
    noted = checks
    if len(checks) > _MOST_NOTED:
        by_error = sorted(checks, key=lambda check: (check.max_error is None, check.max_error or 0), reverse=True)
        noted = by_error[:_MOST_NOTED]
        stage.notice(f"Of {len(checks)} compared tensors, these have the largest errors. report.json has all.")
    for check in noted:
        stage.notice(f"In {title}, '{check.name}' {check.detail}.")
    for check in checks:
        check.name += f" in {title}"
    stage.checks += checks


def report_rows(rows: Rows, subject: Subject, stage: Stage) -> None:
    """Say what the figures were measured on."""
    if not rows.calibration and subject.trial.is_full_integer:
        stage.notice(
            "The errors are those on generated samples. To measure them on real inputs, give some with --data."
        )
    elif not rows.calibration:
        stage.notice("Ranges were measured on generated samples. Real inputs may go further: give some with --data.")
    if rows.judged and rows.are_apart:
        count = len(rows.judged.rows)
        which = "of --eval-data" if subject.options.eval_data else "of --data that were held out of the calibration"
        stage.notice(f"The errors are those on {count} {'row' if count == 1 else 'rows'} {which}.")
    if subject.trial.largest and not subject.judge.largest:
        detail = "the model does not take a sample that is repeated up to the largest shapes; give one with --data"
        stage.checks.append(Check("the largest shape", "output", "unverified", detail))


def report_target(fp32_nodes: Sequence[str], options: Options, stage: Stage) -> None:
    target = options.target
    if fp32_nodes and not target.pins_layers:
        detail = f"the trtexec of {target.title} can't keep a node in FP32, so run `trtprep verify --outputs`"
        stage.checks.append(Check("nodes kept in FP32", "output", "unverified", detail))
    if options.precision == "int8" and options.dla is not None:
        stage.notice("Before TensorRT 11, Q/DQ layers fall back to the GPU. For the DLA, use --precision fp16.")
    if options.precision == "int8" and target.boards_without_int8:
        stage.notice(
            f"On {target.boards_without_int8}, INT8 gains nothing, since the GPU has no INT8 arithmetic. "
            "Use --precision fp16 there."
        )


def _detections(subject: Subject) -> list[str]:
    return [name for name in subject.outputs if name not in subject.judged and name not in subject.trial.states]


def _overlap(results: Iterable[tuple[Arrays, Arrays]], subject: Subject) -> Overlap | None:
    names, options, found = _detections(subject), subject.options, []
    for pair in results:
        wants, gots = ([{name: each[name] for name in names}] for each in pair)
        if common := overlap(wants, gots, options.precision, options.rtol):
            found.append(common)
    if not found:
        return None
    return Overlap(sum(each.found for each in found), sum(each.total for each in found), found[0].share)


def report_detections(lowered: Lowered, subject: Subject, stage: Stage) -> None:
    """Say how many detections stay the same."""
    if not _detections(subject):
        return
    judge, name = subject.judge, f"detections in {subject.options.precision.upper()}"
    common = _overlap(judge.results(lowered.computed, judge.outputs_on_judged_rows), subject)
    if common is None:
        stage.checks.append(Check(name, "output", "unverified", "no sample yields a detection with a score"))
        return
    stage.checks.append(check := common.check(name))
    stage.notice(f"Of the {name}, {check.detail}.")


def golden_costs(lowered: Lowered, subject: Subject) -> tuple[dict[str, float], dict[str, float]]:
    """Return each output's error on each golden sample, and the share of the tolerance that those with parts use.

    The error of detections is the share of them that is lost.
    """
    errors: dict[str, float] = {}
    shares: dict[str, float] = {}
    for profile, feeds in {0: subject.trial.golden, **subject.trial.further_goldens}.items():
        its_errors, its_shares = _costs_on(feeds, lowered, subject)
        errors |= {profile_prefix(profile) + name: error for name, error in its_errors.items()}
        shares |= {profile_prefix(profile) + name: share for name, share in its_shares.items()}
    return errors, shares


def _costs_on(feeds: Arrays, lowered: Lowered, subject: Subject) -> tuple[dict[str, float], dict[str, float]]:
    judge, detections = subject.judge, _detections(subject)
    plain = [name for name in subject.outputs if name in subject.judged]
    wants, gots = judge.on_sample(lowered.computed, feeds, [*plain, *detections])
    costs = judge.costs([({name: wants[name] for name in plain}, gots)])
    errors = {name: cost.max_error for name, cost in costs.items() if not cost.fault}
    shares = {name: cost.share_used for name, cost in costs.items() if cost.part_count > 1}
    common = _overlap([(wants, gots)], subject) if detections else None
    return errors | dict.fromkeys(detections, common.lost if common else 0.0), shares
