"""Integer formulas over open sizes, with enough algebra to prove that two are equal or that one is the larger."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from trtprep.options.shapes import MOST_TERMS, Sum


class _Unknown(NamedTuple):
    key: Hashable  # unknowns with equal keys are the same number
    least: int  # never negative


_Term = frozenset[tuple[_Unknown, int]]  # a product of unknowns, each with its power
_NO_UNKNOWNS: _Term = frozenset()


@dataclass(frozen=True)
class Formula:
    """A polynomial in unknown integers. Formulas that compare equal have the same value for all inputs."""

    terms: frozenset[tuple[_Term, int]]  # each with its coefficient, which is not 0

    @property
    def number(self) -> int | None:
        """The value, if it is a constant."""
        if any(term for term, _ in self.terms):
            return None
        return sum(coefficient for _, coefficient in self.terms)

    @property
    def least(self) -> int | None:
        """A number that the value is never below, if one can be shown."""
        shifted = number(0)  # with each unknown counted from its least value, so that all start at 0
        for term, coefficient in self.terms:
            factors = [unknown(each.key) + each.least for each, power in term for _ in range(power)]
            shifted += product(factors) * coefficient
        if any(term and coefficient < 0 for term, coefficient in shifted.terms):
            return None
        return dict(shifted.terms).get(_NO_UNKNOWNS, 0)

    @property
    def unknowns(self) -> set[Formula]:
        return {unknown(*each) for term, _ in self.terms for each, _ in term}

    @property
    def is_one_unknown(self) -> bool:
        return self.unknowns == {self}

    def substituted(self, values: Mapping[Formula, Formula]) -> Formula:
        """Put formulas in the place of unknowns."""
        if not any(each in values for each in self.unknowns):
            return self
        total = number(0)
        for term, coefficient in self.terms:
            factors = [unknown(*each) for each, power in term for _ in range(power)]
            total += product(values.get(each, each) for each in factors) * coefficient
        return total

    def as_sum(self, named: Mapping[str, Formula]) -> Sum | None:
        """Return the formula as a sum of these unknowns and a number, if it is one."""
        factors = dict(self.terms)
        offset, names = factors.pop(_NO_UNKNOWNS, 0), []
        by_term = {term: name for name, each in named.items() for term, _ in each.terms}
        for term, factor in factors.items():
            if term not in by_term or not 0 < factor <= MOST_TERMS:
                return None
            names += [by_term[term]] * factor
        return Sum.of(names, offset) if names else None

    def is_at_least(self, other: Formula | int) -> bool:
        least = (self - other).least
        return least is not None and least >= 0

    def __add__(self, other: Formula | int) -> Formula:
        total = Counter(dict(self.terms))
        total.update(dict(_formula(other).terms))
        return _from_terms(total)

    def __sub__(self, other: Formula | int) -> Formula:
        return self + _formula(other) * -1

    def __mul__(self, other: Formula | int) -> Formula:
        total: Counter[_Term] = Counter()
        for term, coefficient in self.terms:
            for other_term, other_coefficient in _formula(other).terms:
                powers = Counter(dict(term)) + Counter(dict(other_term))
                total[frozenset(powers.items())] += coefficient * other_coefficient
        return _from_terms(total)

    def __floordiv__(self, other: Formula | int) -> Formula:
        divisor, least = _formula(other).number, self.least
        key = ("quotient", self, _formula(other))
        if divisor is None and (exact := self._over_one_term(_formula(other))):
            return exact
        if divisor is None or divisor <= 0:
            return unknown(key, 0 if self.is_at_least(0) and _formula(other).is_at_least(0) else None)
        if all(coefficient % divisor == 0 for term, coefficient in self.terms if term):
            return _from_terms({term: coefficient // divisor for term, coefficient in self.terms})
        return unknown(key, None if least is None else least // divisor)

    def _over_one_term(self, divisor: Formula) -> Formula | None:
        """Return the quotient if the divisor, such as 2 * batch, is never 0 and is a factor of every term."""
        if len(divisor.terms) != 1 or not divisor.is_at_least(1):
            return None
        ((factors, scale),) = divisor.terms
        powers, quotient = Counter(dict(factors)), {}
        for term, coefficient in self.terms:
            if coefficient % scale or powers - Counter(dict(term)):
                return None
            quotient[frozenset((Counter(dict(term)) - powers).items())] = coefficient // scale
        return _from_terms(quotient)

    def __mod__(self, other: Formula | int) -> Formula:
        if self // other * other == self:
            return number(0)
        return unknown(("remainder", self, _formula(other)), 0 if _formula(other).is_at_least(0) else None)


def number(value: int) -> Formula:
    return _from_terms({_NO_UNKNOWNS: value})


def unknown(key: Hashable, least: int | None = 0) -> Formula:
    """Return an integer of which only a lower bound is known, or with None not even that."""
    if least is None:
        return unknown((key, "above 0")) - unknown((key, "below 0"))
    if least < 0:
        return unknown(key) + least
    return _from_terms({frozenset({(_Unknown(key, least), 1)}): 1})


def product(factors: Iterable[Formula]) -> Formula:
    return math.prod(factors, start=number(1))


def either(key: Hashable, a: Formula, b: Formula) -> Formula:
    """Return a number that is one of two. `key` stands for what chooses."""
    if a == b:
        return a
    least = None if a.least is None or b.least is None else min(a.least, b.least)
    return unknown((key, frozenset({a, b})), least)


def smaller(a: Formula, b: Formula) -> Formula:
    if a.is_at_least(b):
        return b
    return a if b.is_at_least(a) else either("smaller", a, b)


def larger(a: Formula, b: Formula) -> Formula:
    if a.is_at_least(b):
        return a
    if b.is_at_least(a):
        return b
    bounds = [least for least in (a.least, b.least) if least is not None]
    return unknown(("larger", frozenset({a, b})), max(bounds, default=None))


def _formula(value: Formula | int) -> Formula:
    return number(value) if isinstance(value, int) else value


def _from_terms(terms: Mapping[_Term, int]) -> Formula:
    return Formula(frozenset((term, coefficient) for term, coefficient in terms.items() if coefficient))
