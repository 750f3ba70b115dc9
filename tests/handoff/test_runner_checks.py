"""run.py gives the verdict of `verify`, on right answers and on wrong ones."""

from collections import Counter

import numpy as np
import pytest

from trtprep.commands import verify

from tests.handoff.devices import Golden, worst_of
from tests.handoff.test_checker import (
    PRECISIONS,
    boxes_beside_scores,
    changed,
    detections,
    in_order,
    normal,
    perturbed,
    random_output,
)


def verdict(golden, outputs):
    """Return the status that both give."""
    checks = verify._compared(outputs, golden.expected, golden.manifest, None, None)
    assert golden.by_runner(outputs) == worst_of(check.status for check in checks)
    return golden.by_runner(outputs)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_wrong_answers_of_every_kind_fail(tmp_path, precision):
    a = boxes_beside_scores()
    golden = Golden(tmp_path, {"a": a}, precision)
    assert verdict(golden, {"a": a}) == "passed"
    moved = [changed(a, (7, 5), value) for value in (3, np.nan, -np.inf)]
    for wrong in [*moved, a * np.float32([1, 1, 1, 1, 0, 0]), a.reshape(6, 30), a[:1], a[:0], a * 0]:
        assert verdict(golden, {"a": wrong}) == "failed"


@pytest.mark.parametrize(
    ("want", "wrong", "status"),
    [
        (np.float32([np.nan, np.inf, 1]), np.float32([0, np.inf, 1]), "passed"),
        (np.float32([np.nan, np.inf]), np.float32([np.nan, -np.inf]), "unverified"),
        (np.int64([2**62]), np.int64([2**62 + 1]), "passed"),
        (np.array([True, False]), np.array([True, True]), "passed"),
        (np.array(3, "int32"), np.array(4, "int32"), "passed"),
        (np.array(0.5, "float32"), np.float32([0.5]), "passed"),
        (normal(0, 4), normal(1, 4), "unverified"),
    ],
)
def test_each_type_and_rank_is_judged(tmp_path, want, wrong, status):
    golden = Golden(tmp_path, {"a/b:0": want})
    assert (verdict(golden, {"a/b:0": want}), verdict(golden, {"a/b:0": wrong})) == (status, "failed")


@pytest.mark.parametrize("precision", PRECISIONS)
def test_verdicts_are_those_of_verify_on_seeded_perturbations(tmp_path, precision):
    verdicts = Counter()
    for seed in range(90):
        random = np.random.default_rng([seed, PRECISIONS.index(precision)])
        want = random_output(random)
        fields = [{}, {}, {}, {"rtol": 1e-3}, {"atol": 1e-2}, {"is_half": True}][seed % 6]
        if precision != "fp32" and seed % 2:
            fields["golden_errors"] = {"y": 10 ** random.uniform(-3, 1)}
            fields["golden_shares"] = {"y": random.uniform(0, 3)}
        golden = Golden(tmp_path, {"y": want}, precision, **fields)
        verdicts.update(verdict(golden, {"y": perturbed(want, random)}) for _ in range(4))
    assert min(verdicts["passed"], verdicts["failed"]) >= 30, verdicts


def test_fp32_detections_may_change_places_only_where_scores_tie(tmp_path):
    want = detections([0.9, 0.7, 0.7, 0.5, 0.3, 0.3])
    golden = Golden(tmp_path, want, detections=list(want))
    for got, status in [
        (in_order(want, [0, 2, 1, 3, 5, 4]), "passed"),
        (in_order(want, [1, 0, 2, 3, 4, 5]), "failed"),
        (in_order(want, [0, 1, 1, 3, 4, 5]), "failed"),
        (in_order(want, [0, 1, 2, 3, 4]), "failed"),
        (want | {"boxes": want["boxes"][:, [0, 2, 1, 3, 4, 5]]}, "failed"),  # without their classes
        (want | {"boxes": want["boxes"][::-1]}, "failed"),
        (want | {"boxes": changed(want["boxes"], (1, 5), 7)}, "unverified"),
        (want | {"boxes": changed(want["boxes"], (1, slice(4, 6)), 7)}, "failed"),
        (in_order(want, [0, 2, 1, 3, 4, 5]) | {"count": want["count"] - 1}, "failed"),
    ]:
        assert verdict(golden, got) == status


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_detections_in_a_lower_precision_need_only_overlap(tmp_path, precision):
    want = detections([0.9, 0.7, 0.6, 0.5, 0.3, 0])
    golden = Golden(tmp_path, want, precision, detections=list(want))
    for got, status in [
        (in_order(want, [4, 3, 2, 1, 0, 5]), "passed"),
        (want | {"boxes": want["boxes"] * 1.005}, "passed"),
        (in_order(want, [0, 1, 2, 3, 5, 5]) | {"count": want["count"] - 1}, "unverified"),
        (in_order(want, [0, 1, 2, 3]) | {"count": want["count"] - 1}, "unverified"),
        (in_order(want, [0, 0, 0, 0, 0, 5]), "failed"),
        (in_order(want, []), "failed"),
        (want | {"boxes": want["boxes"] + 40}, "failed"),
        (want | {"boxes": want["boxes"][:, :5]}, "failed"),
        (want | {"boxes": changed(want["boxes"], (0, 5, 0), np.nan)}, "failed"),
        (want | {"classes": want["classes"] + 1}, "failed"),
        (want | {"count": want["count"] + 1}, "failed"),
    ]:
        assert verdict(golden, got) == status
