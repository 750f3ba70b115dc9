"""Unique names for files that need them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable


class Namer:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._tries: Counter[str] = Counter()

    def claim(self, wanted: str) -> str:
        """Return `wanted`, with a number after it if it is taken."""
        name = wanted
        while name in self._taken:
            self._tries[wanted] += 1
            name = f"{wanted}_{self._tries[wanted]}"
        self._taken.add(name)
        return name
