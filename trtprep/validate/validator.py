"""Check each stage once, and on a mismatch find out who is to blame."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np

from trtprep.errors import ConversionError, listing
from trtprep.export.onnx_graph import Held
from trtprep.freeze.selection import Selection
from trtprep.graph.edits import Edit, Silence
from trtprep.graph.ir import Value
from trtprep.graph.model import Model
from trtprep.options.table import Options
from trtprep.passes import schedule
from trtprep.passes.editor import Editor
from trtprep.passes.manager import PassManager
from trtprep.passes.rewrites.dead_branches import remove_dead_branches
from trtprep.passes.rewrites.dropout import bypass_dropout
from trtprep.passes.rewrites.identities import remove_identities
from trtprep.passes.rewrites.randomness import random_nodes
from trtprep.passes.walk import apply_rewrite
from trtprep.report.model import Check, Stage
from trtprep.sources.contrib_ops import op_behind
from trtprep.sources.source import Source
from trtprep.validate.branch_search import reach_every_region
from trtprep.validate.checker import WHOLE_MODEL, Checker
from trtprep.validate.compare import Tolerance
from trtprep.validate.data import Given
from trtprep.validate.dataset import Dataset
from trtprep.validate.detections import ORDER
from trtprep.validate.further import FurtherCheck
from trtprep.validate.kernel_spread import KernelSpread, measure_spread
from trtprep.validate.narrowing import check_narrowing
from trtprep.validate.oracle import EndlessLoop, Oracle
from trtprep.validate.precise_kernels import may_meet_imprecise_kernels, opened_with_precise_kernels
from trtprep.validate.probes import replaced_tensors, shielded_tensors
from trtprep.validate.reference import Reference, Run
from trtprep.validate.runners import Results, opened_graph, opened_onnx, run_graph, run_onnx, run_saved_model
from trtprep.validate.sample_shapes import ShapePlan, takes
from trtprep.validate.samples import Sample
from trtprep.validate.sizes import SizeCheck, SizeOutcome
from trtprep.validate.streamed import add_telling_sample, differing, held_count
from trtprep.validate.ties import NEAR_TIES, Ties, ties_in_graph, ties_in_onnx

_ROUNDING = "If an error of that size is only rounding for this model, say so with --rtol and --atol."
_ALL_BITS, _BITS_OF_INT32 = 63, 31


def _unverified_as_random(model: Model) -> list[Check]:
    reason = "the source is random, so only the next stages are checked"
    return [Check(name, "output", "unverified", reason) for name in model.outputs]


def _unverified_stand_ins(model: Model) -> list[Check]:
    ops = {op_behind(node.origin.function) for node in model.graph.walk() if node.origin}
    reason = "so the reference runs trtprep's own form of it; give expected outputs in --data"
    return [
        Check(op, "structure", "unverified", f"TensorFlow lacks {op}, {reason}") for op in sorted(filter(None, ops))
    ]


def _add_new(checks: Sequence[Check], stage: Stage) -> None:
    """A stage may be checked several times, and these checks say the same each time."""
    stage.checks += [check for check in checks if check not in stage.checks]


class Validator:
    """Holds the samples and the source's answers. After a change of meaning, `oracle` is the edited source's."""

    def __init__(self, source: Source, selection: Selection, frozen: Model, options: Options, data: Given) -> None:
        self.source, self.selection, self.options, self.given = source, selection, options, data
        self.frozen = frozen.copy()
        self.tolerance = Tolerance(options.rtol, options.atol, frozen.is_half())
        self._held_count = held_count(data.data, self.frozen) if data.data else 0
        given = [data.data[position] for position in range(self._held_count)] if data.data else []
        self.waived: list[Edit] = []
        self.spread: KernelSpread | None = None  # of a full-integer model, once it is exported
        try:
            self.original = Oracle(self._reference([]), given).ask(generate_for=frozen)
        except EndlessLoop:
            raise
        except ConversionError:
            # The model's asserts may hold for real data only. They have no part in its answers.
            self.waived = [Silence(node.origin) for node in frozen.graph.walk() if node.op == "Assert" and node.origin]
            if given or not self.waived:
                raise
            self.original = Oracle(self._reference([]), []).ask(generate_for=frozen)
        self.oracle = self.original
        self._first_count = len(self.original.samples)  # later ones are there to reach a branch
        first = self.original.samples[0].feeds if self.original.samples else {}
        self._plan = ShapePlan(self.frozen, {name: np.shape(array) for name, array in first.items()})
        if self._streamed():
            add_telling_sample(self.frozen, self.original, self._streamed_samples(), self.tolerance)
        self._unreached = reach_every_region(self.frozen, self.original, self._streamed_samples(), self._plan, options)
        if not any(sample.expected for sample in given):
            self._unreached += _unverified_stand_ins(frozen)
            for name, why in self._reference([]).doubts().items():
                self._unreached.append(
                    Check(name, "structure", "unverified", f"{why}; give expected outputs in --data")
                )

    def check_frozen(self, model: Model, stage: Stage) -> None:
        if self.oracle.note:
            stage.notice(self.oracle.note)
        if self._is_source_random:
            first = random_nodes(model)[0]
            if self.options.until == "freeze":
                raise ConversionError(
                    f"the model gives other answers on each call: node '{first.name}' ({first.op}) is random.",
                    "If it is dropout, --until rewrite removes it. To keep it, unchecked, add --no-validate.",
                )
            stage.checks += _unverified_as_random(model)
            return
        # The expected outputs may be for inference mode, which the graph is not in yet.
        checks = self._check_graph(model, self.oracle, [], with_expected=self.options.until == "freeze")
        self._conclude(stage, checks, "the frozen graph")

    def check_rewritten(self, before: Model, model: Model, edits: Sequence[Edit | None], stage: Stage) -> None:
        self.oracle = self._oracle_after(edits)
        replaced, count = replaced_tensors(model)
        if len(replaced) < count:
            stage.checks.append(
                Check("replaced tensors", "structure", "passed", f"{len(replaced)} of {count} were compared")
            )
        checks = self._check_graph(model, self.oracle, replaced, with_expected=True)
        try:
            self._conclude(stage, checks, "the rewritten graph")
        except ConversionError as error:
            is_ours = any(check.status == "failed" and check.kind != "expected" for check in checks)
            blamed = self._blame(before) if is_ours else None
            raise blamed or error from None

    def check_edited(self, model: Model, stage: Stage) -> None:
        if stage.name == "freeze" and self._is_source_random:
            stage.checks += _unverified_as_random(model)
            return
        checks = self._check_graph(model, self.oracle, replaced_tensors(model)[0], with_expected=True)
        self._conclude(stage, checks, "the graph as the script edited it")

    def check_to_be_stored(self, model: Model, stage: Stage) -> None:
        """Check a graph that is to be the result, and that has passed its stage's checks, on the further samples."""
        if stage.name != "freeze" or not self._is_source_random:
            opened = functools.partial(opened_graph, model, self.options.timeout)
            whole = functools.partial(run_graph, model, self.oracle.samples, model.graph.results, self.options.timeout)
            self._report_spread(model, whole, stage)
            self._check_streamed(model, opened, lambda oracle: self._check_graph(model, oracle, [], True), stage)
            sizes = SizeCheck(self.frozen, model, self._plan).run(None, {})
            ways = [opened()]
            self._check_further(ties_in_graph(model, self.options.timeout), ways, sizes, stage, "the graph", _ALL_BITS)

    def check_saved_model(self, model: Model, folder: Path, stage: Stage) -> None:
        oracle = self.oracle
        if oracle.reference and oracle.answers:  # a SavedModel shows no inner tensor, but runs the graph's own kernels
            ties = ties_in_graph(model, self.options.timeout)
            stepwise = ties.op_by_op(oracle.reference, oracle.samples, self.tolerance)
            oracle = stepwise.oracle if stepwise else oracle
        checker = Checker(oracle, self.tolerance, readable=())
        checks = checker.check(model, lambda samples, _: run_saved_model(folder, model, samples), [], False)
        for check in checks:
            check.name += " in the SavedModel"
        self._conclude(stage, [check for check in checks if check.kind != "inner"], "the SavedModel")

    def check_onnx(
        self,
        model: Model,
        path: Path,
        wider: Path,
        names: Mapping[Value, str],
        counterparts: Mapping[Value, Held],
        stage: Stage,
        edit: str | None = None,
    ) -> None:
        """Check the file at `path`.

        Inner tensors are read by their `names` from `wider`, which is that file or a copy that also returns them.
        `counterparts` says how the file holds each tensor of the model.
        """

        def run(samples: Sequence[Sample], inner: Sequence[Value]) -> Results:
            results = run_onnx(path, model, samples, model.output_names)
            if inner:
                results += run_onnx(wider, model, samples, [names[value] for value in inner], has_inner=wider == path)
            return results

        ties = ties_in_onnx(model, path, counterparts)

        def check_against(oracle: Oracle) -> list[Check]:
            checks = Checker(oracle, self.tolerance, names, ties).check(model, run, shielded_tensors(model), True)
            for check in checks:
                if edit and check.name != WHOLE_MODEL:
                    check.name += f" after {edit}"
            return checks

        subject = f"after the edit {edit}, the ONNX model" if edit else "the ONNX model"
        self._conclude(stage, check_against(self.oracle), subject)
        self._report_spread(model, lambda: run(self.oracle.samples, []), stage)
        opened = None if model.plugins() else functools.partial(opened_onnx, path, model)
        self._check_streamed(model, opened, check_against, stage, subject)
        narrowing = check_narrowing(model, self.options.target)
        _add_new(narrowing, stage)
        bits = _ALL_BITS if self.options.target.has_int64 else _BITS_OF_INT32
        if any(check.status == "unverified" for check in narrowing):
            bits = 0  # large integers may differ, and the report says so
        if not model.plugins():
            sizes = SizeCheck(self.frozen, model, self._plan).run(path, counterparts)
            ways = [opened_onnx(path, model)]
            if may_meet_imprecise_kernels(model):
                ways.append(opened_with_precise_kernels(path, model))
            self._check_further(ties, ways, sizes, stage, subject, bits)

    def _report_spread(self, model: Model, run_whole: Callable[[], Results], stage: Stage) -> None:
        """Say how far a quantised model's results are from those of the file as its users run it."""
        reference = self.oracle.reference
        if not (reference and (spread := measure_spread(self.oracle, model))):
            return
        if reference.is_quantised:
            spread.add(dict(zip(model.outputs, run_whole())))
            self.spread = spread
        stage.notice(spread.describe() if reference.is_quantised else spread.describe_float_weights())

    def generated_samples(self) -> list[Sample]:
        """Return the usual generated samples that the source takes. The last is the golden one, without --data."""
        return self.oracle.samples[self._held_count : self._first_count]

    def golden_sample(self, profile: int = 0) -> Sample | None:
        """Return the sample that a bundle stores for this profile: the user's first that fits, or a generated one."""
        position = self._golden_position(profile)
        return None if position is None else self.oracle.samples[position]

    def golden(self, model: Model) -> dict[str, np.ndarray]:
        """Return one sample and the reference's outputs for it, keyed as --data takes them.

        The keys of the sample for each profile after the first start with "profile1/" and so on.
        """
        arrays: dict[str, np.ndarray] = {}
        for profile in range(len(self._plan.profiles)):
            if (position := self._golden_position(profile)) is None:
                continue
            sample, prefix = self.oracle.samples[position], f"profile{profile}/" if profile else ""
            if outputs := self.oracle.answers[position] if self.oracle.answers else sample.expected:
                arrays |= {f"{prefix}in/{name}": array for name, array in sample.feeds.items() if name in model.inputs}
                arrays |= {f"{prefix}out/{name}": np.asarray(array) for name, array in outputs.items()}
        return arrays

    def _golden_position(self, profile: int) -> int | None:
        for position in (*range(self._held_count), *reversed(range(self._held_count, self._first_count))):
            shapes = {name: np.shape(array) for name, array in self.oracle.samples[position].feeds.items()}
            if takes(self._plan.profiles[profile].model, shapes):
                return position
        return None

    @functools.cached_property
    def _is_source_random(self) -> bool:
        """Dropout that keeps everything has a random op, and yet gives the same answers on each call."""
        if not random_nodes(self.frozen):
            return False
        editor = Editor(self.frozen.copy(), self.options, Stage("freeze"))
        for step in (remove_identities, remove_dead_branches, bypass_dropout):
            apply_rewrite(step, editor)
        return bool(editor.edits or random_nodes(editor.model))

    def _oracle_after(self, edits: Sequence[Edit | None]) -> Oracle:
        if not edits:
            return self.original
        if None in edits:
            return Oracle(None, self.original.samples, "the source is in training mode, and no small edit changes that")
        oracle = Oracle(self._reference([edit for edit in edits if edit]), self.original.samples).ask()
        oracle.style = self.original.style
        return oracle

    def _reference(self, edits: Sequence[Edit]) -> Reference:
        return Reference(self.source, self.selection, self.frozen, self.options.timeout, [*self.waived, *edits])

    def _check_graph(self, model: Model, oracle: Oracle, replaced: list[Value], with_expected: bool) -> list[Check]:
        def run(samples: Sequence[Sample], inner: Sequence[Value]) -> Results:
            return run_graph(model, samples, [*model.graph.results, *inner], self.options.timeout)

        ties = ties_in_graph(model, self.options.timeout)
        return Checker(oracle, self.tolerance, ties=ties).check(model, run, replaced, with_expected)

    def _check_further(
        self,
        ties: Ties,
        ways: Sequence[AbstractContextManager[Run]],
        sizes: SizeOutcome,
        stage: Stage,
        subject: str,
        integer_bits: int,
    ) -> None:
        """Each of the `ways` runs the same model. A later one is opened only if those before it have failed."""
        if not self.oracle.answers:
            return
        further = FurtherCheck(self.frozen, self.oracle, self._plan, self.tolerance, integer_bits, sizes.suspects, ties)
        outcomes = (further.run(ties.model, opened) for opened in ways)
        first = next(outcomes)
        outcome = next((each for each in outcomes if not each.failed_on), first) if first.failed_on else first
        if outcome.notice:
            stage.notice(outcome.notice)
        if not outcome.failed_on:
            for check in stage.checks:
                if check.kind == "output" and check.status == "passed" and not check.detail:
                    check.detail = outcome.summary
            _add_new(outcome.checks, stage)
            if failed := [check for check in sizes.checks if check.status == "failed"]:
                self._conclude(stage, failed, subject)
            _add_new(sizes.checks, stage)
            return
        self._fail_on([outcome.failed_on], outcome.checks, stage, subject)

    def _streamed(self) -> list[tuple[Dataset, range]]:
        """Return the user's datasets, each with the positions of its batches that are not held."""
        starts = [(self.given.data, self._held_count), (self.given.eval_data, 0)]
        return [(data, range(start, len(data))) for data, start in starts if data and start < len(data)]

    def _streamed_samples(self) -> Iterator[Sample]:
        return (data[position] for data, positions in self._streamed() for position in positions)

    def _check_streamed(
        self,
        model: Model,
        opened: Callable[[], AbstractContextManager[Run]] | None,
        check_against: Callable[[Oracle], list[Check]],
        stage: Stage,
        subject: str = "the graph",
    ) -> None:
        """Check the batches that are not held. If the model can't be `opened`, each of them gets the full check."""
        held = [Sample(sample.feeds, {}) for sample in self.oracle.samples]
        count = 0
        for data, positions in self._streamed():
            if not (self.oracle.answers or data.expected):
                continue  # the stage is unverified already
            count += len(positions)
            doubted = differing(model, data, positions, self.oracle, opened, self.tolerance) if opened else positions
            step = max(self._held_count, 1)
            for start in range(0, len(doubted), step):
                samples = [data[position] for position in doubted[start : start + step]]
                checks = check_against(Oracle(self.oracle.reference, [*samples, *held], self.oracle.reason).ask())
                if any(check.status == "failed" for check in checks):
                    self._fail_on(samples, checks, stage, subject)
                known = {check.name for check in stage.checks if check.status == "unverified"}
                stage.checks += [check for check in checks if check.status == "unverified" and check.name not in known]
        if count:
            _add_new([Check("further rows", "structure", "passed", f"outputs agree on {count} more batches")], stage)

    def _fail_on(self, samples: Sequence[Sample], checks: list[Check], stage: Stage, subject: str) -> None:
        """Raise the error for these failed checks, or one that names the rewrite to blame."""
        # With these samples among the others, the rewrites can be replayed on them, and `debug` can look inside.
        for oracle in dict.fromkeys([self.original, self.oracle]):
            for sample in samples:
                oracle.add(Sample(sample.feeds, {}))
        try:
            self._conclude(stage, checks, subject)
        except ConversionError as error:
            blamed = self._blame(self.frozen.copy()) if stage.name != "freeze" else None
            raise blamed or error from None

    def _conclude(self, stage: Stage, checks: list[Check], subject: str) -> None:
        """Add the checks to the stage, and raise an error about `subject` if one has failed."""
        stage.checks += checks
        _add_new(self._unreached, stage)
        for check in checks:
            if check.name.startswith((ORDER, NEAR_TIES)) and check.status == "passed":
                stage.notice(f"In {subject}, {check.detail}.")
        described = [self.oracle.reference.describe()] if self.oracle.reference and self.oracle.answers else []
        expected = ["the expected outputs in --data"] if any(check.kind == "expected" for check in checks) else []
        stage.reference = "; and ".join([*expected, *described]) or None
        if not (failed := [check for check in checks if check.status == "failed"]):
            return
        if all(check.kind == "expected" for check in failed):
            agrees = " TensorFlow's own run of the model differs from them too." if self.oracle.answers else ""
            raise ConversionError(
                f"the outputs in --data are not this model's: '{failed[0].name}' {failed[0].detail}.{agrees}",
                f"Check that they were made by this model, from these feeds. {_ROUNDING}",
            )
        first = next((check for check in failed if check.kind == "output"), failed[0])
        others = [check.name for check in failed if check is not first and check.kind == "output"]
        also = f" So do {listing(others)}." if others else ""
        name = first.name if first.name == WHOLE_MODEL else f"'{first.name}'"
        raise ConversionError(
            f"{subject} gives other answers than the source: {name} {first.detail}.{also}",
            f"{self._about_empty_axes()}`trtprep debug` names the first tensor that differs. {_ROUNDING}",
        )

    def _about_empty_axes(self) -> str:
        empty = [name for name, ranges in self.frozen.ranges.items() if any(each and not each.min for each in ranges)]
        if not empty:
            return ""
        return (
            f"Some samples leave {listing(empty, 3)} empty. ONNX has no convolution or mean of no values, "
            "so if the model has one, start that range at 1. "
        )

    def _blame(self, before: Model) -> ConversionError | None:
        """Rewrite again, checking after each step, and return an error that names the first bad one."""
        editor = Editor(before, self.options, Stage("rewrite"))
        oracles = {0: self.original}

        def first_failure() -> Check | None:
            if random_nodes(before):
                return None
            if len(editor.edits) not in oracles:
                oracles[len(editor.edits)] = self._oracle_after(editor.edits)
            checks = self._check_graph(
                before, oracles[len(editor.edits)], replaced_tensors(before)[0], with_expected=False
            )
            return next((check for check in checks if check.status == "failed"), None)

        if first_failure():
            return None  # it was edited before the rewrites began
        manager = PassManager(editor)
        if not (blamed := manager.blame(schedule.REWRITE_STAGE, first_failure)):
            return None
        culprit, check = blamed
        return ConversionError(
            f"the rewrite {culprit.name} changed the answers: '{check.name}' {check.detail}.",
            f"{manager.way_around(culprit)}. {_ROUNDING}",
            manager.skipping(culprit),
        )
