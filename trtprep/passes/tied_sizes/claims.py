"""What the user's flags and the graph say of the open sizes, and the ranges that follow from it all."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from trtprep.errors import InputError
from trtprep.graph.ir import Node
from trtprep.options.named_sizes import Axis
from trtprep.options.shapes import DEFAULT_BATCH, MOST_TERMS, Range, Sum

_REMEDY = "Make the ranges agree. Or give only one of them, and -1 for each axis that follows from it."


class Claim(NamedTuple):
    """The range that a flag gives to an axis or to a named size."""

    subject: Axis | str
    sizes: Range


class Equation(NamedTuple):
    """Two sizes that a node needs to be equal."""

    a: Sum
    b: Sum
    node: Node
    may_broadcast: bool


class Disagreement(InputError):
    """Ranges that can't all hold, since their sizes are tied."""


class Claims:
    """Each axis starts as the user named it, or with a name of its own. A tie replaces one name by a sum of others."""

    def __init__(
        self,
        axes: Mapping[Axis, Sum],
        profiles: Sequence[Sequence[Claim]],
        typed: Collection[str],
        batches: Collection[Axis],
    ) -> None:
        """`typed` are the names that the user chose, and `batches` the leading axes of inputs that have rows."""
        self.axes = dict(axes)
        self.names = list(dict.fromkeys(name for total in axes.values() for name in total.names))
        self.doubts: list[Disagreement] = []  # ties that were not made, since the model may do without them
        self._profiles, self._typed, self._batches = profiles, typed, batches
        self._replaced: dict[str, Sum] = {}
        self._first_ranges = self.ranges()

    def least(self, name: str) -> int:
        return min(ranges[name].min if name in ranges else 1 for ranges in self._first_ranges)

    def ranges(self) -> list[dict[str, Range]]:
        """Return, for each profile, the range of each name that is left and that the claims give one."""
        return [self._solved(number, self._replaced) for number in range(len(self._profiles))]

    def widened(self) -> dict[Axis, Range]:
        """Return the sums of several sizes that reach further than a flag said, with what it said."""
        found = {}
        for claims, ranges in zip(self._profiles, self.ranges()):
            for subject, sizes in claims:
                if isinstance(subject, Axis) and sizes is not DEFAULT_BATCH:
                    reached = self.axes[subject].range_in(ranges)
                    if reached and (reached.min, reached.max) != (sizes.min, sizes.max):
                        found[subject] = sizes
        return found

    def tie(self, equation: Equation) -> tuple[str, Sum] | None:
        """Make the two sides equal, if a sum can say so. Return the name that is gone, and what it now stands for."""
        a, b, node, may_broadcast = equation
        is_optional = may_broadcast or bool(node.branches())
        if may_broadcast and (self._only_broadcasts(a, b) or self._only_broadcasts(b, a)):
            return None
        needed = f"node '{node.name}' ({node.op}) needs {self._describe(a)} to equal {self._describe(b)}"
        if is_optional and self._are_told_apart(a, b):
            self._doubt_ranges(a, b, needed)
            return None
        if a.names == b.names and not node.branches() and any(name in self._typed for name in a.names):
            raise Disagreement(
                f"{needed}, but they always differ by {abs(a.offset - b.offset)}.",
                "Mend the offset in --input, or write -1 for the axis that follows from the other.",
            )
        solved = self._solved_for_one(a, b)
        if solved is None:
            self._doubt_ranges(a, b, needed)
            return None
        name, total = solved
        replaced = {old: each.replacing({name: total}) for old, each in self._replaced.items()} | {name: total}
        try:
            for number in range(len(self._profiles)):
                self._solved(number, replaced)
        except Disagreement as error:
            explained = Disagreement(f"{needed}. So {error.cause}", error.remedy)
            if not is_optional:
                raise explained from None
            self.doubts.append(explained)
            return None
        self._replaced = replaced
        self.axes = {axis: each.replacing({name: total}) for axis, each in self.axes.items()}
        return solved

    def is_always_one(self, total: Sum) -> bool:
        return all(total.range_in(ranges) == Range.of(1) for ranges in self.ranges())

    def _only_broadcasts(self, side: Sum, other: Sum) -> bool:
        """A size of 1 fits any other. But a size without a range does follow a batch of 1, or a sum that comes to 1."""
        is_followed = len(side.names) > 1 or any(self.axes[axis] == side for axis in self._batches)
        if is_followed and other.range_in(self.ranges()[0]) is None:
            return False
        return self.is_always_one(side) and not self.is_always_one(other)

    def _doubt_ranges(self, a: Sum, b: Sum, needed: str) -> None:
        """Note it if the ranges of two sizes that stay untied show that they are not equal."""
        for ranges in self.ranges():
            first, second = a.range_in(ranges), b.range_in(ranges)
            if first and second and first != second:
                self.doubts.append(Disagreement(f"{needed}, but one is {first} and the other is {second}.", _REMEDY))

    def _are_told_apart(self, a: Sum, b: Sum) -> bool:
        """Has the user given each side a name and a range of its own?"""
        return all(str(side) in self._typed and side.range_in(self.ranges()[0]) for side in (a, b))

    def _describe(self, total: Sum) -> str:
        """Say a sum in terms of the inputs' axes."""
        if axis := next((axis for axis, each in self.axes.items() if each == total), None):
            return f"{axis} ({total})" if any(name in self._typed for name in total.names) else str(axis)
        parts = []
        for name in total.names:
            holders = [axis for axis, each in self.axes.items() if name in each.names]
            axis = min(holders, key=lambda axis: (len(self.axes[axis].names), abs(self.axes[axis].offset)))
            parts.append(f"{name} (in {axis})" if name in self._typed or self.axes[axis] != Sum((name,)) else str(axis))
        offset = f" {'plus' if total.offset > 0 else 'minus'} {abs(total.offset)}" if total.offset else ""
        return " plus ".join(parts) + offset

    def _solved_for_one(self, a: Sum, b: Sum) -> tuple[str, Sum] | None:
        """Write a = b as NAME = SUM. If either name could go, keep the smaller size, the user's name, or the first."""
        counts = Counter(a.names)
        counts.subtract(b.names)
        factors, offset = {name: count for name, count in counts.items() if count}, a.offset - b.offset
        divisor = math.gcd(*factors.values())
        if len(factors) < 2 or offset % divisor:
            return None
        found = []
        for name, factor in factors.items():
            others = {other: each // -factor for other, each in factors.items() if other != name}
            if abs(factor) == divisor and min(others.values()) > 0 and sum(others.values()) <= MOST_TERMS:
                found.append((name, Sum.of(Counter(others).elements(), offset // -factor)))
        return min(
            found,
            key=lambda each: (each[0] in self._typed, each[1].offset < 0, -self.names.index(each[0])),
            default=None,
        )

    def _solved(self, number: int, replaced: Mapping[str, Sum]) -> dict[str, Range]:
        """Return the ranges of the names in one profile. The default batch counts only where nothing else does."""

        def sum_of(claim: Claim) -> Sum:
            total = self.axes[claim.subject] if isinstance(claim.subject, Axis) else Sum((claim.subject,))
            return total.replacing(replaced)

        # Of two ranges with the same ends, one that was given a size to tune for goes first.
        claims = sorted(
            ((claim, sum_of(claim)) for claim in self._profiles[number]),
            key=lambda each: (len(set(each[1].names)), each[0].sizes.opt == each[0].sizes.min),
        )
        typed = [each for each in claims if each[0].sizes is not DEFAULT_BATCH]
        defaults = [each for each in claims if each[0].sizes is DEFAULT_BATCH]
        ranges: dict[str, Range] = {}
        sources: dict[str, Claim] = {}
        # A sum tells the range of one name only once its others have theirs, so the claims are read more than once.
        for claim, total in (*typed, *typed, *defaults, *typed):
            missing = set(total.names) - set(ranges)
            if len(missing) == 1:
                (name,) = missing
                if sizes := _range_of_part(name, total, claim.sizes, ranges):
                    ranges[name], sources[name] = sizes, claim
        where = f" in profile {number}" if len(self._profiles) > 1 else ""
        for claim, total in typed:
            reached = total.range_in(ranges)
            if len(set(total.names) - set(ranges)) > 1 or (reached and _agrees(reached, claim.sizes, total, ranges)):
                continue
            since = [_said(sources[name]) for name in dict.fromkeys(total.names) if name in sources]
            fault = f"must be {reached}" if reached else f"stands for {total}"
            because = f", since {' and '.join(dict.fromkeys(since))}" if since else ""
            raise Disagreement(f"{_subject(claim)} {fault}{where}{because}, but it is given as {claim.sizes}.", _REMEDY)
        return ranges


def _range_of_part(name: str, total: Sum, sizes: Range, others: Mapping[str, Range]) -> Range | None:
    """Return the range of one name that gives the sum these `sizes`, or None if there is none."""
    if total == Sum((name,)):
        return sizes
    count = total.names.count(name)
    rest = Sum(tuple(each for each in total.names if each != name), total.offset).range_in(others)
    assert rest
    least, tuned, most = (whole - part for whole, part in zip(sizes, rest))
    if least % count or most % count or not 0 <= least <= most:
        return None
    return Range(least // count, min(max(tuned, least), most) // count, most // count)


def _agrees(reached: Range, typed: Range, total: Sum, ranges: Mapping[str, Range]) -> bool:
    """A sum of several sizes may be given a narrower range, as a model's limit on its positions is."""
    if len({name for name in total.names if ranges[name].fixed is None}) > 1 and typed.fixed is None:
        return reached.min <= typed.min and typed.max <= reached.max
    return (reached.min, reached.max) == (typed.min, typed.max) and typed.opt in (reached.opt, typed.min)


def _subject(claim: Claim) -> str:
    return str(claim.subject) if isinstance(claim.subject, Axis) else f"the size '{claim.subject}'"


def _said(claim: Claim) -> str:
    return f"{_subject(claim)} is {claim.sizes}"
