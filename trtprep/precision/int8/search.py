"""Choose which layers run in INT8.

1. Calibrate: one pass over the data gives FP16's ranges and INT8's statistics.
2. Rank the layers by sensitivity. Leave out the few that cause much of the error, and more if the tolerance needs it.
3. Judge the result on rows that none of this has seen.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

from trtprep.graph.names import source_name
from trtprep.precision.int8.balance import Balanced, balance
from trtprep.precision.int8.beside import Beside, Built, Form, settle_beside
from trtprep.precision.int8.layers import Layer, find_layers
from trtprep.precision.int8.placement import Placer
from trtprep.precision.int8.recipes import Recipes, describe
from trtprep.precision.int8.scales import Scales
from trtprep.precision.int8.sensitivity import sensitivities
from trtprep.precision.int8.statistics import MOST_SAMPLED, Statistics
from trtprep.precision.int8.trained import has_trained_range
from trtprep.precision.subject import EXCLUDED, Lowered, Subject, has_passed
from trtprep.precision.wiring import Wiring
from trtprep.report.model import Check

_MOST_SAMPLED_IN_ALL = 2**24  # values
_LARGE_ROW = 2**22  # elements; such rows are calibrated one at a time
# Shares of the tolerance. Unseen rows will do worse than those of the search, so it never uses all.
_SHARE_FOR_SEARCH, _NEGLIGIBLE_SHARE = 0.75, 0.2
_MOST_SPARED = 0.2  # of the layers, that are left out although the tolerance would allow them
_WORTH_SPARING = 1.5  # times the mean squared error of a layer
_SENSITIVE = "it is among the layers most sensitive to INT8"
_NO_RANGE = "the model has no range for its input, and there is no --data to measure one on"
_JUDGED_ROWS_CHOSE = "The first choice failed on the judged rows, so they also decided how many layers are left out."


def search_int8(subject: Subject, source_ops: Mapping[str, str], is_trained: bool) -> Lowered | None:
    """Return None if the model has no layer for INT8. A model that `is_trained` for it is not balanced."""
    wiring, own, never = Wiring(subject.model), subject.own_nodes(), subject.never_lowered()
    own_ops = [op for op in wiring.ops if op.node.name in own]
    layers = find_layers([op for op in own_ops if op.node.name not in never], wiring, source_ops)
    if not layers:
        return None
    placer = Placer(wiring, layers, own.keys() - never.keys())
    choices, beside = _calibrate(subject, wiring, placer, layers, is_trained)
    left_out = {name: never[name] for name in find_layers(own_ops, wiring, source_ops) if name in never}
    if beside.form is Form.BY_A_FLAG:  # TensorRT could give the INT8 layer's result in FP16
        left_out |= {name: reason for name, reason in beside.plan.kept.items() if name in layers}
    if not subject.options.data:
        left_out |= {name: _NO_RANGE for name, layer in layers.items() if not has_trained_range(layer.input, wiring)}
    left_out |= {name: EXCLUDED for name in layers if source_name(name) in subject.excluded}
    most_spared = int(_MOST_SPARED * len(layers)) - len(left_out.keys() & layers.keys())
    lowered = _choose(subject, placer, choices, beside, [name for name in layers if name not in left_out], most_spared)
    lowered.out_of_int8 = left_out | lowered.out_of_int8
    return lowered


def _calibrate(
    subject: Subject, wiring: Wiring, placer: Placer, layers: Mapping[str, Layer], is_trained: bool
) -> tuple[list[Scales], Beside]:
    """Return the scales of the model as it is and, if that pays, as balanced; and what FP16 may do beside INT8."""
    trial = subject.trial
    rows = trial.calibration.in_smallest_batches() if trial.elements_in_a_row > _LARGE_ROW else trial.calibration
    rows = rows.plus(subject.judge.with_longer_rows)
    axes = placer.possible_tensors()
    most_sampled = min(MOST_SAMPLED, _MOST_SAMPLED_IN_ALL // len(axes))
    statistics = {name: Statistics(axis, len(rows), most_sampled) for name, axis in axes.items()}
    plan, peaks = subject.plan_half(rows, {name: each.add for name, each in statistics.items()})
    models = [Balanced(subject.model, statistics, {}, 0)]
    if not is_trained:
        subject.progress("evening out the channels")
        balanced = balance(wiring, layers, statistics, peaks, subject.store)
        models += [balanced] if balanced.equalised or balanced.smoothing else []
    as_bytes = subject.options.target.is_strongly_typed
    choices = [Scales(each, layers, as_bytes, subject.store, trial.is_full_integer) for each in models]
    return choices, settle_beside(subject, plan)


def _choose(
    subject: Subject, placer: Placer, choices: list[Scales], beside: Beside, candidates: list[str], most_spared: int
) -> Lowered:
    judge, recipes = subject.judge, Recipes(subject, placer, choices)
    recipe = recipes.best(candidates)
    errors = sensitivities(subject, placer, recipe, candidates)
    ranked = sorted(candidates, key=errors.__getitem__)
    count = len(ranked)
    if judge.share_used(beside.build(subject, placer, recipe, ranked).computed) > _NEGLIGIBLE_SHARE:
        count -= _spared_count([errors[name] for name in ranked], most_spared)
        recipe = recipes.best(ranked[:count])  # the spared layers may have decided the first

    @functools.lru_cache(maxsize=2)
    def built(count: int) -> Built:
        subject.progress(f"trying INT8 on {count} of {len(ranked)} layers")
        return beside.build(subject, placer, recipe, set(ranked[:count]))

    @functools.cache
    def verdict(count: int) -> list[Check]:
        return judge.verdict(built(count).computed)

    if not subject.trial.metric:
        count = _most(count, lambda each: judge.leaves_room(built(each).computed, _SHARE_FOR_SEARCH)) or min(count, 1)
    notices = [f"What is not INT8 stays in FP32, since {beside.why_not}."] if beside.why_not else []
    if not has_passed(verdict(count)):
        count = _most(count - 1, lambda each: has_passed(verdict(each)))
        notices.append(_JUDGED_ROWS_CHOSE)
    return Lowered(
        stored=built(count).stored,
        computed=built(count).computed,
        checks=verdict(count),
        in_half=set(beside.plan.candidates),
        in_fp32=beside.plan.kept,
        in_int8=set(ranked[:count]),
        out_of_int8=dict.fromkeys(reversed(ranked[count:]), _SENSITIVE),
        sensitivities=errors,
        notices=[describe(recipe, ranked[:count], subject.trial.calibration.row_count), *notices],
    )


def _spared_count(rising: Sequence[float], most: int) -> int:
    """Return how many of the most sensitive layers are worth their cost in speed if they stay in FP16.

    The errors of separate layers add up as squares. A layer is worth it while it has far more than its share of those.
    """
    squares = [each**2 for each in rising]
    for spared in range(most):
        if squares[-1] <= _WORTH_SPARING * sum(squares) / len(squares):
            return spared
        squares.pop()
    return max(most, 0)


def _most(limit: int, passes: Callable[[int], bool]) -> int:
    """Bisect for the largest count up to the limit that passes. It is 0 if none does."""
    if limit <= 0 or passes(limit):
        return max(limit, 0)
    low, high = 0, limit
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if passes(middle) else (low, middle)
    return low
