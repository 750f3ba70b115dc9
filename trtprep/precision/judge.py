"""Run a lowered model beside the FP32 one, which was checked against the source, and say what it costs."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from trtprep.errors import ConversionError
from trtprep.precision.detectors import cut_at
from trtprep.precision.runs import rounding_every_result
from trtprep.precision.store import Arrays, Store
from trtprep.precision.trial import Feeds, Trial
from trtprep.report.model import Check
from trtprep.validate.compare import Series, Tolerance
from trtprep.validate.reduced import Cost, cost_of, merged
from trtprep.validate.samples import stretched

_MOST_COMPARED_AT_ONCE = 2**21  # elements
_ELEMENTS_FOR_A_TRIAL, _LEAST_SEARCH_ROWS, _MOST_SEARCH_ROWS = 1.5e9, 16, 256
_MOST_STORED_BYTES = 2**29
_HARDEST_BATCHES = 4


@dataclass(frozen=True)
class Answers:
    """Some samples, and an FP32 model's values of some tensors on each. Large values wait in the store."""

    samples: Iterable[Arrays]
    model: onnx.ModelProto  # whose outputs are those tensors
    stored: list[dict[str, onnx.TensorProto]]  # for the first samples; any others are computed each time


class Judge:
    """`model` is the FP32 one. Its outputs include the `judged` tensors."""

    def __init__(
        self,
        model: onnx.ModelProto,
        judged: Sequence[str],
        trial: Trial,
        tolerance: Tolerance,
        precision: str,
        store: Store,
    ) -> None:
        self._model, self._judged, self._trial = model, judged, trial
        self._tolerance, self._precision, self._store = tolerance, precision, store
        count = trial.rows_within(_ELEMENTS_FOR_A_TRIAL, _LEAST_SEARCH_ROWS, _MOST_SEARCH_ROWS)
        self.search_rows: Feeds = trial.calibration.thinned(count)
        try:
            self._largest: Answers | None = self.answers(model, trial.largest, judged) if trial.largest else None
        except ConversionError:
            self._largest = None

    @property
    def largest(self) -> Sequence[Arrays]:
        """The samples of the largest shapes, if the model takes them."""
        return self._trial.largest if self._largest else ()

    @property
    def with_longer_rows(self) -> list[Arrays]:
        """Those of the largest samples that are more than a larger batch, each cut to the golden sample's batch."""
        golden, named = self._trial.golden, self._trial.sizes
        in_golden = named.sizes_in({name: np.shape(array) for name, array in golden.items()})
        batches = {name: size for name, size in in_golden.items() if named.position_of(name) == 0}
        largest = ({name: np.shape(array) for name, array in feeds.items()} for feeds in self.largest)
        shapes = [named.shapes_at(named.sizes_in(each) | batches, each) for each in largest]
        return [stretched(golden, each) for each in shapes if any(each[name] != golden[name].shape for name in each)]

    def answers(self, model: onnx.ModelProto, samples: Iterable[Arrays], names: Sequence[str]) -> Answers:
        answers, size = Answers(samples, cut_at(model, names), []), 0
        run = self._store.session(answers.model)
        for feeds in samples:
            wants = run(feeds)
            answers.stored.append({name: self._store.tensor(name, values) for name, values in wants.items()})
            size += sum(values.nbytes for values in wants.values())
            if size > _MOST_STORED_BYTES:
                break
        return answers

    def results(self, lowered: onnx.ModelProto, answers: Answers) -> Iterator[tuple[Arrays, Arrays]]:
        """Yield the wanted and the lowered model's values for each sample. No more of the model runs than they need."""
        names = [output.name for output in answers.model.graph.output]
        run = self._store.session(rounding_every_result(cut_at(lowered, names)))
        in_fp32 = functools.cache(lambda: self._store.session(answers.model))
        for position, feeds in enumerate(answers.samples):
            if position < len(answers.stored):
                wants = {name: self._store.values(tensor) for name, tensor in answers.stored[position].items()}
            else:
                wants = in_fp32()(feeds)
            yield wants, run(feeds)

    def costs(self, results: Iterable[tuple[Arrays, Arrays]]) -> dict[str, Cost]:
        """Return what each tensor costs over all samples, of which only a few are held at a time."""
        found: dict[str, list[Cost]] = {}
        for held in _in_runs(results):
            for name in held[0][0]:
                wants, gots = [each[name] for each, _ in held], [each[name] for _, each in held]
                if name in self._trial.zero_points:
                    wants, gots = _in_steps(wants, gots, self._trial.zero_points[name])
                found.setdefault(name, []).append(cost_of(wants, gots, self._tolerance, self._precision))
        return {name: merged(costs, self._tolerance, self._precision) for name, costs in found.items()}

    @functools.cached_property
    def _on_search_rows(self) -> Answers:
        return self.answers(self._model, self.search_rows, self._judged)

    @functools.cached_property
    def _on_judged_rows(self) -> Answers:
        return self.answers(self._model, self._trial.judged, self._judged)

    def share_used(self, lowered: onnx.ModelProto) -> float:
        """Return the largest share of the tolerance that a tensor uses on the rows of the search."""
        return _most_used(self.costs(self.results(lowered, self._on_search_rows)).values())

    def share_used_at_largest(self, lowered: onnx.ModelProto) -> float:
        return _most_used(self.costs(self.results(lowered, self._largest)).values()) if self._largest else 0

    def leaves_room(self, lowered: onnx.ModelProto, share: float) -> bool:
        """Does the model use at most this share of the tolerance in the search, and hold at the largest shapes?"""
        return self.share_used(lowered) <= share and self.share_used_at_largest(lowered) <= 1

    def add_hardest_rows(self, lowered: onnx.ModelProto) -> None:
        """Add to the search the judged batches on which this model does worst."""
        shares = [_most_used(self.costs([pair]).values()) for pair in self.results(lowered, self._on_judged_rows)]
        hardest = set(np.argsort(shares)[-_HARDEST_BATCHES:].tolist())
        self.search_rows = self.search_rows.plus([each for at, each in enumerate(self._trial.judged) if at in hardest])
        self.__dict__.pop("_on_search_rows", None)

    def verdict(self, lowered: onnx.ModelProto) -> list[Check]:
        """Return the checks on the judged rows and at the largest shapes. A metric takes the tolerance's place."""
        share = np.inf if self._trial.metric else 1
        costs = self.costs(self.results(lowered, self._on_judged_rows))
        checks = [cost.check(name, share) for name, cost in costs.items()]
        if self._largest:
            costs = self.costs(self.results(lowered, self._largest))
            checks += [cost.check(f"{name} at the largest shape", share) for name, cost in costs.items()]
        if self._trial.metric:
            wants, gots = zip(*self.results(lowered, self.outputs_on_judged_rows))
            checks.append(self._trial.metric.check(wants, gots))
        return checks

    @functools.cached_property
    def outputs_on_judged_rows(self) -> Answers:
        """The model's real outputs, which for a detector follow its NMS."""
        names = [each.name for each in self._model.graph.output if each.name not in self._trial.states]
        if not self._trial.detections:
            return self._on_judged_rows
        inner = set(self._trial.instead)
        return self.answers(self._model, self._trial.judged, [name for name in names if name not in inner])

    def on_sample(self, lowered: onnx.ModelProto, feeds: Arrays, names: Sequence[str]) -> tuple[Arrays, Arrays]:
        return next(self.results(lowered, self.answers(self._model, [feeds], names)))


def _in_steps(wants: Series, gots: Series, zero_point: int) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return a quantised output as the floats that it stands for. One step is its own rounding, and is no error."""
    wanted, found = ([np.asarray(each, "float32") - zero_point for each in series] for series in (wants, gots))
    if any(want.shape != got.shape for want, got in zip(wanted, found)):
        return wanted, found
    return wanted, [got - np.sign(got - want) for want, got in zip(wanted, found)]


def _most_used(costs: Collection[Cost]) -> float:
    return max((cost.share_used for cost in costs), default=0)


def _in_runs(results: Iterable[tuple[Arrays, Arrays]]) -> Iterator[list[tuple[Arrays, Arrays]]]:
    held: list[tuple[Arrays, Arrays]] = []
    size = 0
    for wants, gots in results:
        held.append((wants, gots))
        size += sum(map(np.size, wants.values()))
        if size >= _MOST_COMPARED_AT_ONCE:
            yield held
            held, size = [], 0
    if held:
        yield held
