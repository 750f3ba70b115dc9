"""Keep the source from running a sample that --max-steps would cut short. On such a sample it may never end."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from trtprep.errors import listing
from trtprep.graph.model import Model
from trtprep.graph.names import CUT_SHORT
from trtprep.options.shapes import format_shape
from trtprep.sources.source import Arrays
from trtprep.tfbridge.graph_def import opened_model
from trtprep.tfbridge.kernels import RunError

Run = Callable[[Arrays], Arrays]


class PastTheBound(RunError):
    """The source takes more steps on a sample than the engine would."""

    def __init__(self, feeds: Arrays) -> None:
        super().__init__(ValueError("it takes more steps than --max-steps allows"))
        self.inputs = listing([f"{name}={format_shape(array.shape)}" for name, array in feeds.items()])


@contextlib.contextmanager
def within_the_bound(
    frozen: Model, seconds: float | None, source: contextlib.AbstractContextManager[Run]
) -> Iterator[Run]:
    """Open the source behind a check of each sample by the frozen graph, whose loops do end."""
    stored = {name: weights.load() for name, weights in frozen.constants.items()}
    with opened_model(frozen, [frozen.outputs[CUT_SHORT]], seconds) as is_cut_short, source as run_source:

        def run(feeds: Arrays) -> Arrays:
            given = {name: feeds[name] for name in frozen.inputs if name in feeds}
            if is_cut_short(stored | given)[0]:
                raise PastTheBound(given)
            return run_source(feeds)

        yield run
