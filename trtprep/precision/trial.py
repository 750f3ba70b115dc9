"""Choose the samples and the tensors on which a lower precision is calibrated, searched for and judged."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trtprep.export.exported import Exported
from trtprep.freeze.frozen import Frozen
from trtprep.graph.model import Model
from trtprep.options.named_sizes import NamedSizes
from trtprep.options.table import Options
from trtprep.precision.metric import Metric
from trtprep.precision.rows import Rows
from trtprep.precision.store import Arrays
from trtprep.validate.dataset import Dataset, single_sample
from trtprep.validate.probes import before_suppression, detection_outputs
from trtprep.validate.sample_shapes import ShapePlan, Shapes
from trtprep.validate.samples import Sample, candidate_samples, stretched
from trtprep.validate.validator import Validator

_SMALLER_BATCH = 4


@dataclass(frozen=True)
class Feeds:
    """Batches of feeds, with the inputs that the bundle stores. Each is read when it is needed."""

    parts: Sequence[Dataset]
    stored: Arrays

    def __iter__(self) -> Iterator[Arrays]:
        return ({**self.stored, **sample.feeds} for part in self.parts for sample in part)

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    @property
    def row_count(self) -> int:
        return sum(len(part.rows) for part in self.parts)

    def thinned(self, count: int) -> Feeds:
        return Feeds([part.thinned(count) for part in self.parts], self.stored)

    def in_smallest_batches(self) -> Feeds:
        return Feeds([part.in_smallest_batches() for part in self.parts], self.stored)

    def plus(self, batches: Sequence[Arrays]) -> Feeds:
        return Feeds([*self.parts, *map(single_sample, batches)], self.stored)


@dataclass(frozen=True)
class Trial:
    calibration: Feeds  # ranges are measured on all of these, and the search runs on some
    judged: Feeds
    golden: Arrays  # the sample that the bundle stores
    further_goldens: dict[int, Arrays]  # those that it stores for the other profiles, by their numbers
    largest: Sequence[Arrays]  # the first sample, repeated up to the profile's largest shapes if it is far smaller
    sizes: NamedSizes
    elements_in_a_row: int  # of all the tensors that one row leads to, which stands for the time that it takes
    metric: Metric | None
    path_with_inner: Path  # of a file that also returns the tensors in `instead`
    detections: Sequence[str]  # the outputs that follow an NMS
    instead: Sequence[str]  # the tensors that are judged in their place
    states: Collection[str]  # the outputs that only feed the next call
    in_branches: Collection[str]  # the source's nodes that only some inputs run
    is_full_integer: bool
    zero_points: Mapping[str, int]  # of the outputs whose integers stand for real numbers

    def rows_within(self, elements: float, least: int, most: int) -> int:
        """Return how many rows lead to about this many elements."""
        return max(least, min(most, int(elements / self.elements_in_a_row)))


def make_trial(frozen: Frozen, exported: Exported, validator: Validator | None, rows: Rows, options: Options) -> Trial:
    model = frozen.model
    stored = {name: weights.load() for name, weights in model.constants.items()}
    if validator and validator.given.data and rows.calibration:
        parts, golden = [rows.calibration], validator.given.data[0]
    else:
        generated = _generated(model, validator)
        parts, golden = [single_sample(sample.feeds) for sample in generated], generated[-1]
    golden = (validator and validator.golden_sample()) or golden
    calibration = Feeds(parts, stored)
    first = {**stored, **golden.feeds}
    shapes = {name: np.shape(array) for name, array in first.items()}
    plan = ShapePlan(model, shapes)
    work = plan.work(shapes)
    batch = validator.given.data.batch_sizes()[0] if validator and validator.given.data else 1
    inner_names = exported.onnx.inner_names
    return Trial(
        calibration=calibration,
        judged=Feeds([rows.judged], stored) if rows.judged else calibration,
        golden=first,
        further_goldens={
            number: {**stored, **sample.feeds}
            for number in range(1, len(model.profiles()))
            if validator and (sample := validator.golden_sample(number))
        },
        # Sums over a picture and positions in a sequence grow with its size, and may leave a lower precision's range.
        largest=[stretched(first, each) for each in plan.biggest if not _is_about_as_large(shapes, each)],
        sizes=model.open_sizes(),
        elements_in_a_row=max(work.total // batch if work else 1, 1),
        metric=Metric.of(options, rows.judged),
        path_with_inner=exported.path_with_inner,
        detections=detection_outputs(model),
        instead=[inner_names[value] for value in before_suppression(model) if value in inner_names],
        states=set(model.states.values()),
        in_branches={node.name for node in model.graph.walk() if node.branches()},
        is_full_integer=frozen.source.is_full_integer,
        zero_points=_zero_points(frozen),
    )


def _zero_points(frozen: Frozen) -> dict[str, int]:
    runtime, selection = frozen.source.runtime, frozen.selection
    return {
        name: rounding.zero_point
        for name, ref in selection.outputs.items()
        if runtime and "int" in selection.edges[name].dtype and (rounding := runtime.rounding(ref))
    }


def _generated(model: Model, validator: Validator | None) -> list[Sample]:
    taken = validator.generated_samples() if validator else []
    return taken or next(candidate_samples(model)).samples


def _is_about_as_large(sampled: Shapes, largest: Shapes) -> bool:
    """Few models sum over their batch, so a somewhat smaller one will do."""
    return all(
        sampled[name][1:] == shape[1:] and math.prod(sampled[name]) * _SMALLER_BATCH >= math.prod(shape)
        for name, shape in largest.items()
    )
