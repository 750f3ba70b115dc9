"""Compare what one stage made with the oracle, tensor by tensor."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence

import numpy as np

from trtprep.graph.ir import Value
from trtprep.graph.model import Model
from trtprep.graph.names import CUT_SHORT
from trtprep.report.model import Check
from trtprep.sources.nodes import Ref
from trtprep.sources.source import Arrays
from trtprep.tfbridge.kernels import RunError
from trtprep.validate.compare import Series, Tolerance, compare, proves_nothing
from trtprep.validate.detections import in_reference_order, overlap
from trtprep.validate.kernel_spread import KernelSpread, measure_spread
from trtprep.validate.oracle import Oracle
from trtprep.validate.probes import (
    depends_on_data,
    detection_outputs,
    follows_rounding,
    follows_sigmoid,
    hidden_tensors,
    shielded_tensors,
)
from trtprep.validate.quantised import Stepwise
from trtprep.validate.reduced import compare_reduced
from trtprep.validate.rounding import (
    MAGNIFIED,
    is_lost_in_noise,
    is_stray,
    is_tail_of_sigmoid,
    judge_small_values,
    settle_as_rounding,
    settle_small_values,
)
from trtprep.validate.runners import Results
from trtprep.validate.samples import Sample
from trtprep.validate.ties import Ties

WHOLE_MODEL = "the model"
Runner = Callable[[Sequence[Sample], Sequence[Value]], Results]
_CALLS_IN_A_STREAM = 3
_MOST_SPREAD = 0.25  # of an output's largest value


def _has_failed(checks: Sequence[Check]) -> bool:
    return any(check.status == "failed" for check in checks)


def _remembering(run: Runner) -> Runner:
    """Return a runner that runs once for each list of tensors. A replay of ties gives it the same feeds again."""
    known: dict[tuple[Value, ...], Results] = {}

    def run_once(samples: Sequence[Sample], inner: Sequence[Value]) -> Results:
        if tuple(inner) not in known:
            known[tuple(inner)] = run(samples, inner)
        return known[tuple(inner)]

    return run_once


class Checker:
    def __init__(
        self, oracle: Oracle, tolerance: Tolerance, readable: Collection[Value] | None = None, ties: Ties | None = None
    ) -> None:
        """`readable` has the inner tensors that the runner can return, if it can't return all."""
        self.oracle, self.tolerance, self.readable, self.ties = oracle, tolerance, readable, ties

    def check(self, model: Model, run: Runner, replaced: Sequence[Value], with_expected: bool) -> list[Check]:
        """Return the checks of inner tensors, in running order, and then those of the outputs.

        `run` returns the model's outputs, followed by the inner tensors that it is given.
        """
        oracle = self.oracle
        expected = [sample.expected for sample in oracle.samples if sample.expected and with_expected]
        if not model.states:
            run = _remembering(run)
        if expected and (spread := measure_spread(oracle, model)):
            checks = self.check(model, run, replaced, with_expected=False)
            return checks + self._expected_of_other_kernels(model, expected, spread)
        try:
            stepwise = self._op_by_op()
        except RunError as error:
            return [Check(WHOLE_MODEL, "output", "failed", f"does not run op by op: {error}")]
        if stepwise:
            return self._after_op_by_op(stepwise, model, run, replaced)
        checks = self._compare(model, run, replaced, expected)
        if not (_has_failed(checks) and self.ties and oracle.reference and oracle.answers):
            return checks
        if not (replay := self.ties.replay(oracle.reference, oracle.samples, self.tolerance)):
            return checks
        again = Checker(replay.oracle, self.tolerance, self.readable)._compare(model, run, replaced, [])
        # The expected outputs are for the source's own choices, so it is the source that must give them.
        answers: dict[str, Series] = {name: oracle.output(name) for name in model.outputs}
        again += [check for check in self._check_outputs(model, answers, expected, {}) if check.kind == "expected"]
        return checks if _has_failed(again) else [*replay.checks, *again]

    def _op_by_op(self) -> Stepwise | None:
        oracle = self.oracle
        if not (self.ties and oracle.reference and oracle.answers):
            return None
        return self.ties.op_by_op(oracle.reference, oracle.samples, self.tolerance)

    def _after_op_by_op(self, stepwise: Stepwise, model: Model, run: Runner, replaced: Sequence[Value]) -> list[Check]:
        """Check what follows from a full-integer model's quantised tensors as closely as any other model."""
        if stepwise.at_fault:
            return [stepwise.check]
        reference = self.oracle.reference
        assert reference
        of_the_file = [value for value in replaced if reference.can_override(str(value.source))]
        rest = Checker(stepwise.oracle, self.tolerance, self.readable)
        checks = [stepwise.check, *rest._compare(model, run, of_the_file, [], with_stream=False)]
        return checks + self._stream(model, run, run(self.oracle.samples, [])) if model.states else checks

    def _expected_of_other_kernels(self, model: Model, expected: list[Arrays], spread: KernelSpread) -> list[Check]:
        """The user's outputs for a quantised model may be from any of its kernels, so the source must be near them."""
        allowances, checks = spread.allowances(), []
        names = [name for name in model.outputs if name in expected[0]]
        detections = [name for name in detection_outputs(model) if name in names]
        lists = [[{name: each[name] for name in detections} for each in run] for run in (expected, spread.answers)]
        if detections and (common := overlap(lists[0], lists[1], "int8", self.tolerance.rtol)):
            checks.append(common.check("detections", least=(1 - spread.lost_detections()[detections[0]]) / 2))
            checks[-1].kind = "expected"
            names = [name for name in names if name not in detections]
        for name in names:
            wants, gots = [each[name] for each in expected], self.oracle.output(name)[: len(expected)]
            if name in allowances or not self.tolerance.is_default:
                atol = max(allowances.get(name, 0), self.tolerance.atol or 0)
                checks.append(compare(name, "expected", wants, gots, Tolerance(self.tolerance.rtol or 0, atol)))
            else:
                checks.append(compare_reduced(name, wants, gots, self.tolerance, "int8"))
                checks[-1].kind = "expected"
        return checks

    def _compare(
        self, model: Model, run: Runner, replaced: Sequence[Value], expected: list[Arrays], with_stream: bool = True
    ) -> list[Check]:
        oracle = self.oracle
        if oracle.answers is None and not expected:
            return [Check(name, "output", "unverified", oracle.reason) for name in model.outputs]
        hidden = hidden_tensors(model) if oracle.answers else {}
        wanted, checks = self._inner_answers([*replaced, *hidden.values()] if oracle.answers else [])
        try:
            results = run(oracle.samples, list(wanted))
        except RunError as error:
            if error.lacks_kernel:
                reason = oracle.reason or f"TensorFlow can't run this graph on a CPU ({error})"
                return [Check(name, "output", "unverified", reason) for name in model.outputs]
            return [Check(WHOLE_MODEL, "output", "failed", f"does not run: {error}")]

        stand_ins = {*hidden.values(), *shielded_tensors(model)} if wanted else set()
        inner = self._check_inner(wanted, results[len(model.outputs) :], stand_ins)
        checks += inner.values()
        # A tensor before a softmax vouches for a constant-looking output only if it could itself be compared.
        before_squashing = {
            name: wanted[value]
            for name, value in hidden.items()
            if value in inner and inner[value].status != "unverified"
        }
        checks += self._check_outputs(model, dict(zip(model.outputs, results)), expected, before_squashing)
        if model.states and oracle.answers and with_stream:
            checks += self._stream(model, run, results)
        return checks

    def _inner_answers(self, values: Sequence[Value]) -> tuple[dict[Value, Series], list[Check]]:
        """Return the source's values of those tensors that both sides can show, and a check for each other one."""
        checks, readable = [], []
        for value in dict.fromkeys(values):
            if self.readable is None or value in self.readable:
                readable.append(value)
            else:
                checks.append(Check(value.name, "inner", "unverified", "it can't be read in this file"))
        try:
            answers = self.oracle.inner([str(value.source) for value in readable])
        except RunError as error:
            checks.append(Check("inner tensors", "inner", "unverified", f"they can't be read in the source: {error}"))
            return {}, checks
        return {value: answers[str(value.source)] for value in readable}, checks

    def _check_inner(self, wanted: dict[Value, Series], results: Results, stand_ins: set[Value]) -> dict[Value, Check]:
        """Tensors that stand in for outputs are judged as those are. The others are many, and get the quick way."""
        sources = [str(value.source) for value in wanted]

        def nudged(source: str) -> Series:
            return self.oracle.nudged.inner(sources)[source]

        checks = {}
        for value, source, got in zip(wanted, sources, results):
            tolerance = self.tolerance if value in stand_ins else self.tolerance.coarse
            checks[value] = compare(Ref.parse(source).short, "inner", wanted[value], got, tolerance)
            self._weigh(checks[value], value, wanted[value], got, functools.partial(nudged, source))
        return checks

    def _check_outputs(
        self, model: Model, outputs: dict[str, Series], expected: Sequence[Arrays], before_squashing: dict[str, Series]
    ) -> list[Check]:
        """Compare with the reference, and with the outputs that the user expects, whose samples come first."""
        oracle, detections = self.oracle, detection_outputs(model)
        as_reference, checks = self._in_order(detections, oracle.answers or [], outputs)
        as_expected, more_checks = self._in_order(detections, expected, outputs)
        checks += more_checks
        for name, value in model.outputs.items():
            if name in model.states.values():
                continue
            if oracle.answers:
                checks.append(self._output(name, value, as_reference[name], before_squashing.get(name), detections))
            if expected and name in expected[0]:
                wants = [each[name] for each in expected]
                checks.append(self._against_expected(name, wants, as_expected[name][: len(wants)]))
            elif not oracle.answers:
                checks.append(Check(name, "output", "unverified", oracle.reason))
        return checks

    def _against_expected(self, name: str, wants: Series, gots: Series) -> Check:
        check = compare(name, "expected", wants, gots, self.tolerance)
        if check.status == "failed" and check.max_error is not None and self.tolerance.atol is None:
            nudged = self.oracle.nudged.output(name)[: len(wants)] if self.oracle.answers else None
            settle_small_values(check, judge_small_values(wants, gots, nudged, self.tolerance))
        return check

    def _in_order(
        self, detections: list[str], wants: Sequence[Arrays], outputs: dict[str, Series]
    ) -> tuple[dict[str, Series], list[Check]]:
        """Return the outputs with tied detections where `wants` has them, and a check if any moved."""
        if not (names := [name for name in detections if wants and name in wants[0]]):
            return outputs, []
        gots = [{name: outputs[name][at] for name in names} for at in range(len(wants))]
        wants = [{name: np.asarray(each[name]) for name in names} for each in wants]
        ordered, checks = in_reference_order(wants, gots, self.tolerance)
        return outputs | {name: [each[name] for each in ordered] for name in names}, checks

    def _stream(self, model: Model, run: Runner, results: Results) -> list[Check]:
        """Feed the state back, and compare with the source, which keeps its own."""
        for _ in range(_CALLS_IN_A_STREAM - 1):
            outputs = dict(zip(model.outputs, results))
            samples = [
                Sample(sample.feeds | {name: outputs[output][position] for name, output in model.states.items()}, {})
                for position, sample in enumerate(self.oracle.samples)
            ]
            results = run(samples, [])
        answers = self.oracle.later_answers(_CALLS_IN_A_STREAM)
        return [
            self._later_call(name, [each[name] for each in answers], got)
            for name, got in zip(model.outputs, results)
            if name in answers[0]
        ]

    def _later_call(self, name: str, wants: Series, gots: Series) -> Check:
        """A full-integer model runs op by op only on its first call, so rounding may have spread since."""
        check = compare(f"{name} on call {_CALLS_IN_A_STREAM}", "output", wants, gots, self.tolerance)
        if check.status == "failed" and self.oracle.reference and self.oracle.reference.is_quantised:
            peak = max(np.abs(each, dtype=float).max(initial=0) for each in wants)
            if compare(name, "output", wants, gots, Tolerance(0, _MOST_SPREAD * peak)).status == "passed":
                settle_as_rounding(check, "which may be the rounding of earlier calls")
        return check

    def _output(
        self, name: str, value: Value, got: Series, before_squashing: Series | None, detections: list[str]
    ) -> Check:
        wants = self.oracle.output(name)
        check = compare(name, "output", wants, got, self.tolerance)
        self._weigh(check, value, wants, got, lambda: self.oracle.nudged.output(name))
        reason = check.status == "passed" and proves_nothing(wants, self.tolerance)
        if reason and name == CUT_SHORT and self.oracle.reference and self.oracle.reference.selection.has_step_bound:
            check.detail = "false, as it must be: the source is not run on a sample that passes --max-steps"
        elif reason and name in detections:  # one class, or a list that is always full, is fine if the boxes vary
            if all(proves_nothing(self.oracle.output(each), self.tolerance) for each in detections):
                check.status = "unverified"
                check.detail = "no sample yields a detection, which proves nothing; give real pictures with --data"
        elif reason and proves_nothing(before_squashing or wants, self.tolerance) and depends_on_data(value):
            check.status = "unverified"
            check.detail = f"'{name}' {reason}, which proves nothing; give real inputs with --data"
        return check

    def _weigh(self, check: Check, value: Value, wants: Series, gots: Series, nudged: Callable[[], Series]) -> None:
        """Look again at a failed check: the error may be only rounding that the model itself magnifies."""
        if check.status != "failed" or check.max_error is None or self.tolerance.atol is not None:
            return
        settle_small_values(check, judge_small_values(wants, gots, nudged(), self.tolerance))
        if check.status != "failed" or not self.tolerance.is_default:
            return
        if is_stray(wants, gots) and follows_rounding(value):
            settle_as_rounding(check, "in a few places, after the model rounds to whole numbers")
        elif is_tail_of_sigmoid(wants, gots, self.tolerance) and follows_sigmoid(value):
            settle_as_rounding(check, "which ONNX Runtime's sigmoid may be near 0")
        elif is_lost_in_noise(wants, gots, nudged(), self.tolerance):
            settle_as_rounding(check, MAGNIFIED)
