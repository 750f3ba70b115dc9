"""Put as many nodes into FP16 as the answers allow."""

from __future__ import annotations

import functools
import math
from collections import deque
from collections.abc import Callable

import onnx

from trtprep.graph.names import source_name
from trtprep.graph.weights import HUGE_SIZE
from trtprep.precision.half import in_half, reads
from trtprep.precision.ranges import HEAVY
from trtprep.precision.subject import EXCLUDED, Fitted, Lowered, Subject, has_passed
from trtprep.report.model import Check

LOSES_ACCURACY = "FP16 there loses too much accuracy"
_SHARES_A_TABLE = "a loop reads its large table in FP32, and FP16 would need a second copy"
_MOST_TRIALS = 48
# FP16 is judged by its worst element, which later inputs will exceed, so the search leaves half the tolerance unused.
_SHARE_FOR_SEARCH = 0.5


def search_half(subject: Subject) -> Lowered:
    """The search runs on some of the rows. If its result fails on the others, it runs again with more."""
    judge = subject.judge
    plan, _ = subject.plan_half(subject.trial.calibration.plus(judge.largest), {})
    plan.keep([name for name in plan.candidates if source_name(name) in subject.excluded], EXCLUDED)
    plan.keep(_sharing_tables_with_loops(subject.model.graph, plan.candidates), _SHARES_A_TABLE)

    @functools.lru_cache(maxsize=1)  # mostly the first trial is also the result
    def lowered(names: frozenset[str]) -> Fitted:
        subject.progress(f"trying FP16 on {len(names)} of {len(plan.candidates)} nodes")
        return subject.fitted(in_half(subject.model, names, subject.store))

    @functools.cache
    def verdict(names: frozenset[str]) -> list[Check]:
        return judge.verdict(lowered(names).model)

    def leaves_room(names: frozenset[str]) -> bool:
        return subject.trial.metric is not None or judge.leaves_room(lowered(names).model, _SHARE_FOR_SEARCH)

    chosen = most_that_pass(plan.candidates, leaves_room, _MOST_TRIALS)
    if not has_passed(verdict(chosen)) and not subject.trial.metric:
        judge.add_hardest_rows(lowered(chosen).model)
        chosen = most_that_pass(plan.candidates, leaves_room, _MOST_TRIALS)
    if not has_passed(verdict(chosen)):
        chosen = most_that_pass(
            plan.candidates, lambda names: leaves_room(names) and has_passed(verdict(names)), _MOST_TRIALS
        )
    plan.keep(set(plan.candidates) - chosen, LOSES_ACCURACY)
    return Lowered(lowered(chosen), lowered(chosen).model, verdict(chosen), chosen, plan.kept)


def _sharing_tables_with_loops(graph: onnx.GraphProto, candidates: list[str]) -> set[str]:
    """Return the nodes that read a table which a loop reads too, as a decoder's first step does its embeddings.

    Return none if that would leave FP16 no layer.
    """
    in_loops = {name for node in graph.node if node.op_type == "Loop" for name in reads(node)}
    tables = {each.name for each in graph.initializer if math.prod(each.dims) >= HUGE_SIZE} & in_loops
    sharing = {node.name for node in graph.node if tables.intersection(node.input)}
    layers = {node.name for node in graph.node if node.op_type in HEAVY}.intersection(candidates)
    return sharing if layers - sharing else set()


def most_that_pass(names: list[str], passes: Callable[[frozenset[str]], bool], most_trials: int) -> frozenset[str]:
    """Bisect for a large set of nodes that passes: try all at once, and then the halves of each group that fails."""
    chosen: frozenset[str] = frozenset()
    groups = deque([names] if names else [])
    for _ in range(most_trials):
        if not groups:
            break
        group = groups.popleft()
        if passes(chosen.union(group)):
            chosen = chosen.union(group)
        elif len(group) > 1:
            groups += [group[len(group) // 2 :], group[: len(group) // 2]]
    return chosen
