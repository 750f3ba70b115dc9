"""Choose how to quantise by trying it: with and without balancing, each calibration method, and bias correction."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence

from trtprep.precision.int8.placement import Placer
from trtprep.precision.int8.scales import Scales
from trtprep.precision.int8.sensitivity import Gauge
from trtprep.precision.int8.thresholds import METHODS
from trtprep.precision.int8.writer import Recipe, in_int8
from trtprep.precision.subject import Subject


class Recipes:
    """`choices` are the scales of the model as it is, and of the balanced one if that differs."""

    def __init__(self, subject: Subject, placer: Placer, choices: Sequence[Scales]) -> None:
        self._subject, self._placer, self._choices = subject, placer, choices
        self._gauge = Gauge(subject, subject.judge.search_rows.plus(subject.judge.largest))
        asked = subject.options.calibration
        self._methods = list(METHODS) if asked == "auto" else [asked]
        self._error = functools.cache(self._measure)

    def best(self, layers: Collection[str]) -> Recipe:
        """Settle one choice after another, each by the error with these layers in INT8."""
        if self._choices[0].keeps_ranges:  # its weights are exact, and only a tensor without a range is measured
            return Recipe(self._choices[0], "max" if len(self._methods) > 1 else self._methods[0], corrects_bias=False)
        error = functools.partial(self._error, frozenset(layers))
        first_method = "mse" if "mse" in self._methods else self._methods[0]
        best = min((Recipe(scales, first_method, corrects_bias=True) for scales in self._choices), key=error)
        best = min((best._replace(method=method) for method in self._methods), key=error)
        return min((best._replace(corrects_bias=False), best), key=error)

    def _measure(self, layers: frozenset[str], recipe: Recipe) -> float:
        self._subject.progress(f"trying {recipe.method} calibration on {len(layers)} layers")
        return self._gauge(in_int8(recipe, self._placer, layers).model)


def describe(recipe: Recipe, layers: Collection[str], row_count: int) -> str:
    scales = recipe.scales
    if scales.keeps_ranges:
        return "The scales cover the model's own ranges. TensorRT has no zero point, so a one-sided range loses a bit."
    helps = {
        "equalisation": scales.balanced.equalised,
        "smoothing": any(scales.smoothing(scales.layers[name]) is not None for name in layers),
        "bias correction": recipe.corrects_bias,
    }
    used = ", ".join(name for name, is_used in helps.items() if is_used)
    return f"The scales are from {recipe.method} calibration on {row_count} rows{', with ' + used if used else ''}."
