"""Keep the terminal for progress while other libraries print."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from typing import IO

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

# A log gets a line only for a step that takes longer than this.
_SECONDS_BEFORE_A_LINE = 3


@contextlib.contextmanager
def working(verbose: bool) -> Iterator[Callable[[str], None]]:
    """Yield a function that shows progress. Whatever else is printed goes to stderr with -v, and otherwise nowhere."""
    with contextlib.ExitStack() as stack:
        terminal = stack.enter_context(os.fdopen(os.dup(2), "w", errors="backslashreplace"))
        noise = terminal if verbose else stack.enter_context(open(os.devnull, "w", errors="replace"))  # noqa: PTH123
        stack.enter_context(_printing_to(noise))
        if verbose:
            logging.getLogger("trtprep").addHandler(logging.StreamHandler(terminal))
            logging.getLogger("trtprep").setLevel(logging.DEBUG)
            stack.callback(logging.getLogger("trtprep").handlers.clear)
        yield stack.enter_context(_spinner(terminal) if terminal.isatty() and not verbose else _lines(terminal))


@contextlib.contextmanager
def _printing_to(file: IO[str]) -> Iterator[None]:
    """TensorFlow's C++ writes straight to the file descriptors."""
    saved = {number: os.dup(number) for number in (1, 2)}
    try:
        for number in saved:
            os.dup2(file.fileno(), number)
        yield
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        for number, original in saved.items():
            os.dup2(original, number)
            os.close(original)


@contextlib.contextmanager
def _spinner(terminal: IO[str]) -> Iterator[Callable[[str], None]]:
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn(20), TimeElapsedColumn()
    with Progress(
        *columns, console=Console(file=terminal), transient=True, redirect_stdout=False, redirect_stderr=False
    ) as progress:
        progress.add_task("starting", total=None)
        (task,) = progress.tasks

        def show(text: str) -> None:
            steps = re.search(r"(\d+)/(\d+)$", text)
            # One more than there are, since a bar that is full stops the clock.
            task.completed, task.total = (int(steps[1]), int(steps[2]) + 1) if steps else (0, None)
            progress.update(task.id, description=text)

        yield show


@contextlib.contextmanager
def _lines(log: IO[str]) -> Iterator[Callable[[str], None]]:
    timer = threading.Timer(0, print)

    def show(text: str) -> None:
        nonlocal timer
        timer.cancel()
        timer = threading.Timer(_SECONDS_BEFORE_A_LINE, print, [f"{text} ..."], {"file": log, "flush": True})
        timer.start()

    try:
        yield show
    finally:
        timer.cancel()
