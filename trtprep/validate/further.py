"""Check what is about to be stored on further shapes and values than each stage is checked on.

These samples can be large, so they are made, run and compared one at a time, and only for the outputs.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trtprep.errors import ConversionError
from trtprep.graph.kinds import ops
from trtprep.graph.model import Model
from trtprep.options.shapes import format_shape
from trtprep.report.model import Check
from trtprep.sources.source import Arrays
from trtprep.tfbridge.kernels import RunError
from trtprep.validate.compare import Tolerance, compare
from trtprep.validate.detections import in_reference_order, overlap
from trtprep.validate.input_uses import decides_sizes, is_mask
from trtprep.validate.oracle import Oracle, nudge
from trtprep.validate.probes import (
    detection_outputs,
    follows_choice,
    follows_rounding,
    follows_sigmoid,
    takes_hue_of_squashed,
)
from trtprep.validate.reference import Run
from trtprep.validate.rounding import are_rare_flips, is_stray, is_tail_of_sigmoid, is_within_noise, judge_small_values
from trtprep.validate.sample_shapes import (
    MOST_IN_A_RUN,
    MOST_IN_A_TENSOR,
    ProfilePlan,
    ShapePlan,
    Shapes,
    describe_shapes,
    takes,
)
from trtprep.validate.samples import Feeds, Sample, as_the_source_takes, feeds_at, stretched, with_wide_integers
from trtprep.validate.sizes import Suspect
from trtprep.validate.ties import Ties

NAME = "further samples"
_SEED = 21
_LOUDER = 100  # as pixels of 0 to 255 are beside the usual samples
_INTEGER_BITS = (8, 16, 31, 63)
_RANKING = ops("ArgMax ArgMin TopKV2")  # on loud inputs, saturated scores tie
_ALIKE = 1e-3  # detections that differ by less are the same
_MOST_LOST = 0.05  # of the detections, through near ties


class Candidate(NamedTuple):
    title: str  # completes "on ..."
    feeds: Feeds
    may_be_refused: bool = False  # its shapes are of axes that the model may tie


class Outcome(NamedTuple):
    checks: list[Check]
    summary: str = ""  # of the samples that agreed
    notice: str | None = None
    failed_on: Sample | None = None


class FurtherCheck:
    def __init__(
        self,
        frozen: Model,
        oracle: Oracle,
        plan: ShapePlan,
        tolerance: Tolerance,
        integer_bits: int,
        suspects: Sequence[Suspect],
        ties: Ties,
    ) -> None:
        """Integer inputs get numbers of up to `integer_bits`. The `suspects` are tried first."""
        self._frozen, self._oracle, self._plan, self._tolerance = frozen, oracle, plan, tolerance
        self._integer_bits, self._suspects, self._ties = integer_bits, suspects, ties

    def run(self, model: Model, opened: contextlib.AbstractContextManager[Run]) -> Outcome:
        """Compare the outputs of `model`, which `opened` computes, with the reference's. Stop at the first fault."""
        assert self._oracle.reference
        compared, left_out = 0, []
        agreed = [_shapes_of(sample.feeds) for sample in self._oracle.samples]
        with self._oracle.reference.outputs() as reference, opened as run:
            for title, feeds, may_be_refused in self._candidates():
                try:
                    wants = reference(feeds)
                except RunError as error:
                    left_out.append(title)
                    if error.is_timeout:
                        return Outcome([Check(NAME, "output", "unverified", f"the source did not finish on {title}")])
                    continue
                if self._has_new_overflow(wants):
                    left_out.append(title)
                    continue
                try:
                    checks = self._compare_through_ties(model, feeds, wants, run(feeds), reference)
                except RunError as error:
                    if may_be_refused or error.lacks_kernel:  # the stage's own checks have reported the latter
                        continue
                    checks = [Check("the model", "output", "failed", f"does not run: {error}")]
                if failed := [check for check in checks if check.status == "failed"]:
                    if self._has_source_changed(reference):
                        detail = "the model's variables have changed since it was frozen, so no more was compared"
                        return Outcome([Check(NAME, "output", "unverified", detail)])
                    failed[0].detail += f", on {title}"
                    return Outcome(failed, failed_on=Sample(feeds, {}))
                compared += 1
                agreed.append(_shapes_of(feeds))
        return self._summary(compared, left_out, agreed)

    def _candidates(self) -> Iterator[Candidate]:
        model, plan, style = self._frozen, self._plan, self._oracle.style
        random = np.random.default_rng(_SEED)
        known = [_shapes_of(sample.feeds) for sample in self._oracle.samples]
        first = self._oracle.samples[0].feeds
        planned = [Suspect(describe_shapes(each), each) for each in plan.further() if each not in known]
        for title, shapes in (*self._suspects, *planned):
            feeds = feeds_at(model, shapes, style, random) if style else stretched(first, shapes)
            yield Candidate(title, feeds, may_be_refused=not plan.keeps_ties(shapes))
        if not style:
            return
        # Small models get the shapes of the second sample, which has more values.
        work = plan.work(known[-1])
        shapes = known[-1] if work and work.total < MOST_IN_A_TENSOR // 16 else plan.smallest
        usual = feeds_at(model, shapes, style, random)
        if loud := {name: usual[name] * _LOUDER for name in self._may_be_loud(usual)}:
            yield Candidate(f"values {_LOUDER} times as large", usual | loud)
        last = usual
        for bits in (each for each in _INTEGER_BITS if each <= self._integer_bits):
            wide = with_wide_integers(model, usual, bits, random)
            if any(np.max(wide[name], initial=0) > np.max(last[name], initial=0) for name in wide):
                yield Candidate(f"integers of up to {bits} bits", wide)
            last = wide

    def _may_be_loud(self, feeds: Feeds) -> list[str]:
        """Return the float inputs that may be scaled up without leaving what TensorFlow defines."""
        model = self._frozen
        is_ranked = any(node.op in _RANKING for node in model.graph.walk()) or detection_outputs(model)
        if is_ranked or takes_hue_of_squashed(model):
            return []
        # A cast of a float that the integer can't hold has no defined result.
        if model.is_half() or any(map(follows_rounding, model.graph.results)):
            return []
        typed = {name: as_the_source_takes(model.inputs[name]) for name in feeds}
        floats = {name: value for name, value in typed.items() if value.is_float and value.rank}
        return [name for name, value in floats.items() if not decides_sizes(value) and not is_mask(value)]

    def _has_source_changed(self, reference: Run) -> bool:
        """A script may train its model on between two stages."""
        now = reference(self._oracle.samples[0].feeds)
        checks = (compare(name, "output", self._oracle.output(name)[:1], [now[name]], self._tolerance) for name in now)
        return any(check.status == "failed" for check in checks)

    def _has_new_overflow(self, wants: Arrays) -> bool:
        """Does an output hold NaN or infinities here, and on no earlier sample? Then it is past the model's range."""

        def is_finite(array: np.ndarray) -> bool:
            return array.dtype.kind != "f" or bool(np.isfinite(array).all())

        return any(
            not is_finite(want) and all(map(is_finite, self._oracle.output(name))) for name, want in wants.items()
        )

    def _compare_through_ties(
        self, model: Model, feeds: Feeds, wants: Arrays, gots: Arrays, reference: Run
    ) -> list[Check]:
        assert self._oracle.reference
        stepwise = self._ties.op_by_op(self._oracle.reference, [Sample(feeds, {})], self._tolerance)
        if stepwise and stepwise.at_fault:
            return [stepwise.check]
        if stepwise and stepwise.oracle.answers:
            wants = stepwise.oracle.answers[0]
        checks = self._compare(model, feeds, wants, gots, reference)
        if not stepwise and any(check.status == "failed" for check in checks):
            replay = self._ties.replay(self._oracle.reference, [Sample(feeds, {})], self._tolerance)
            if replay and replay.oracle.answers:
                return self._compare(model, feeds, replay.oracle.answers[0], gots, reference)
        return checks

    def _compare(self, model: Model, feeds: Feeds, wants: Arrays, gots: Arrays, reference: Run) -> list[Check]:
        assert self._oracle.reference
        names = [name for name in model.outputs if name in wants]
        if detections := [name for name in detection_outputs(model) if name in names]:
            wanted, found = ([{name: np.asarray(each[name]) for name in detections}] for each in (wants, gots))
            gots = gots | dict(in_reference_order(wanted, found, self._tolerance)[0][0])
        checks = [compare(name, "output", [wants[name]], [gots[name]], self._tolerance) for name in names]
        failed = [check for check in checks if check.status == "failed"]
        if not failed:
            return checks
        excused = set()
        if detections and (common := overlap(wanted, found, "fp16", _ALIKE)) and common.lost <= _MOST_LOST:
            excused.update(detections)
        with contextlib.suppress(RunError, ConversionError):
            if self._oracle.reference.pixels_as_floats or self._oracle.reference.long_sums:
                (nudged,) = Oracle(self._oracle.reference, [Sample(feeds, {})]).nudged.answers or [wants]
            else:
                nudged = reference(nudge(feeds, self._oracle.reference))
            for name in (check.name for check in failed):
                if self._is_rounding(model, name, *(np.asarray(each[name]) for each in (wants, gots, nudged))):
                    excused.add(name)
        return [check for check in checks if check.name not in excused]

    def _is_rounding(self, model: Model, name: str, want: np.ndarray, got: np.ndarray, moved: np.ndarray) -> bool:
        """These samples are not the user's, so one that the model magnifies rounding on is only set aside."""
        if want.shape != got.shape or want.dtype.kind not in "biuf":
            return False
        value = model.outputs[name]
        if follows_choice(value) and are_rare_flips(want, got, self._tolerance):
            return True
        if follows_rounding(value) and is_stray([want], [got]):
            return True
        if self._tolerance.is_default and follows_sigmoid(value) and is_tail_of_sigmoid([want], [got], self._tolerance):
            return True
        if self._tolerance.atol is None and judge_small_values([want], [got], [moved], self._tolerance) != "failed":
            return True
        return moved.shape == want.shape and is_within_noise(want, got, moved, self._tolerance)

    def _summary(self, compared: int, left_out: list[str], agreed: list[Shapes]) -> Outcome:
        summary = f"also on {compared} further samples" if compared else "no further sample"
        if left_out:
            summary += f"; TensorFlow fails or overflows on {len(left_out)} more, such as {left_out[0]}"
        profiles = self._plan.profiles
        checks = [check for plan in profiles for check in _sizes_not_reached(plan)]
        if len(profiles) > 1:
            checks += [_check_of_profile(number, plan, agreed) for number, plan in enumerate(profiles)]
        notices = filter(None, (_notice_on_largest(plan, left_out) for plan in profiles))
        return Outcome(checks, summary, " ".join(notices) or None)


def _shapes_of(feeds: Feeds) -> Shapes:
    return {name: np.shape(array) for name, array in feeds.items()}


def _notice_on_largest(plan: ProfilePlan, left_out: list[str]) -> str | None:
    largest = describe_shapes(plan.largest)
    if plan.is_capped:
        cap = f"the memory cap of {MOST_IN_A_TENSOR:,} elements in a tensor and {MOST_IN_A_RUN:,} in all"
        tried = "; ".join(map(describe_shapes, plan.biggest)) or "none larger than the first samples"
        return f"The largest shapes, {largest}, are past {cap}. Checked instead: {tried}."
    if plan.groups and largest in left_out:
        return f"TensorFlow fails or overflows on a sample of the largest shapes, {largest}."
    return None


def _sizes_not_reached(plan: ProfilePlan) -> Iterator[Check]:
    for axis, most in plan.cut_short.items():
        detail = f"{axis} was not checked past {most}, since {format_shape(plan.largest[axis.input])}"
        yield Check(f"sizes of {axis.input}", "output", "unverified", f"{detail} is past the memory cap")


def _check_of_profile(number: int, plan: ProfilePlan, agreed: list[Shapes]) -> Check:
    """Say on how many of a profile's shapes the outputs agreed, and whether its corners were among them."""
    name = f"profile {number}"
    count = len({describe_shapes(dict(sorted(each.items()))) for each in agreed if takes(plan.model, each)})
    missed = [which for which, shapes in plan.corners.items() if shapes not in agreed]
    if not count or (missed and not plan.is_capped):  # the cap has a notice of its own
        detail = f"{name} was not checked at its {missed[0]} shapes, {describe_shapes(plan.corners[missed[0]])}"
        return Check(name, "structure", "unverified", detail)
    corners = ", ".join(which for which in plan.corners if which not in missed) or "none"
    return Check(name, "structure", "passed", f"outputs agree on {count} of its shapes; corners among them: {corners}")
