"""Tell the user which flags worked and what they cost, or that none did."""

from __future__ import annotations

import itertools

from trtprep.commands.advice.attempt import Attempt
from trtprep.errors import OpenSizesError, OpError, TrtprepError, listing
from trtprep.options.arguments import as_arguments, command_for, entries_of, shell_text
from trtprep.options.table import FLAGS, Keywords

_MOST_NAMES = 100  # a lost output is named even in a long list


def add_advice(error: TrtprepError, last: Attempt, path: str | None, out_dir: str) -> None:
    """Add the result of a search to the error's `remedy` and `options`. `path` is None for a model in memory."""
    first = last.history()[0]
    if last.error:
        error.options = {}
        error.remedy = f"{error.remedy} {failure(last)}".strip()
        return
    error.options = _changes(first.keywords, last.keywords)
    # The flags say the same as these general remedies, and better.
    is_superseded = isinstance(error, OpenSizesError | OpError)
    sentences = ["" if is_superseded else error.remedy, *consequences(last), _what_to_type(last, path, out_dir)]
    error.remedy = " ".join(filter(None, sentences))


def failure(last: Attempt) -> str:
    """Say why a search that ended in this attempt has no flags to offer."""
    assert last.error
    if last.earlier is None:
        if isinstance(last.error, OpenSizesError):
            return "No sizes that the model takes were found."
        return "There is no cut that leaves any of the network in the engine." if last.error.nodes else ""
    cause = " ".join(line.strip() for line in last.error.cause.splitlines()[:2])
    if _is_cut(last):
        tried = "A cut was tried"
    elif isinstance(last.earlier.error, OpenSizesError):
        tried = "Example sizes were tried"
    else:
        tried = "That was tried"
    return f"{tried}, and the conversion then stops: {cause}"


def consequences(last: Attempt) -> list[str]:
    """Return a sentence for each way in which the converted model is not the one that the user asked for."""
    history = last.history()
    sentences = _losses(last) if _is_cut(last) else []
    if last.options.max_steps and not history[0].options.max_steps:
        sentences.append("That number of steps is an example: put in the most that your inputs need.")
    if any(isinstance(each.error, OpenSizesError) for each in history):
        sentences.append("These sizes are examples that the model takes: put in your own, or ranges as MIN..OPT..MAX.")
    if last.options.bindings.keys() - history[0].options.bindings.keys() and _is_cut(last):
        sentences.append("The sample rate in --set is a guess: put in the one that the model was trained for.")
    if history[0].options.data and not last.options.data:
        sentences.append("--data is left out, since it is for the tensors of the whole model.")
    if history[0].options.precision != last.options.precision:
        sentences.append("So is --precision int8, until you give data for the new inputs and outputs.")
    return sentences


def _is_cut(last: Attempt) -> bool:
    history = last.history()
    return any(
        earlier.error and earlier.error.nodes and _named_tensors(earlier) != _named_tensors(later)
        for earlier, later in itertools.pairwise(history)
    )


def _named_tensors(attempt: Attempt) -> tuple[list[str], list[str]]:
    return list(attempt.options.inputs), list(attempt.options.outputs)


def _losses(last: Attempt) -> list[str]:
    whole = next(each.frozen for each in last.history() if each.frozen)
    assert last.selection and last.imported
    before, after = whole.selection, last.selection
    lost = [name for name, ref in before.outputs.items() if ref not in after.outputs.values()]
    ends = [name for name, ref in after.outputs.items() if ref not in before.outputs.values()]
    starts = [name for name, ref in after.inputs.items() if ref not in before.inputs.values()]
    # --strip-prefix may have shortened the names in the whole model.
    loops_left = [loop.name for loop in last.imported.loops()]
    loops = [loop.name for loop in whole.model.loops() if not any(name.endswith(loop.name) for name in loops_left)]

    losses = [_named(kind, names) for kind, names in (("output", lost), ("loop", loops)) if names]
    sentences = [f"The cut loses {' and '.join(losses)}."] if losses else []
    if not lost:
        sentences.append("Every output is kept.")
    if starts:
        sentences.append(f"The host must compute {_named('new input', starts)}.")
    if ends:
        sentences.append(f"The host gets {_named('new output', ends)} to go on from.")
    return [" ".join(sentences)]


def _named(kind: str, names: list[str]) -> str:
    plural = "s" if len(names) > 1 else ""
    return f"the {kind}{plural} {listing(names, _MOST_NAMES)}"


def _what_to_type(last: Attempt, path: str | None, out_dir: str) -> str:
    """Return the flags to add, or the whole command if some of the user's own flags have to go."""
    lead = "Leave that part to the host, by converting" if _is_cut(last) else "It converts"
    added = added_flags(last.history()[0].keywords, last.keywords)
    if added is not None:
        return f"{lead} with:  {shell_text(as_arguments(added))}"
    words = command_for("convert", path, last.keywords, out_dir) if path else as_arguments(last.keywords)
    return f"{lead} with {'this command' if path else 'these flags'} in place of yours:  {shell_text(words)}"


def _changes(before: Keywords, after: Keywords) -> dict[str, object]:
    return {keyword: after.get(keyword) for keyword in FLAGS if before.get(keyword) is not after.get(keyword)}


def added_flags(before: Keywords, after: Keywords) -> Keywords | None:
    """Return the flags that `after` has beyond `before`, or None if it also drops or changes some."""
    added: dict[str, object] = {}
    for keyword, value in _changes(before, after).items():
        if before.get(keyword) is None:
            added[keyword] = value
            continue
        if not FLAGS[keyword].repeats:
            return None
        old, new = entries_of(keyword, before), entries_of(keyword, after)
        if not old.items() <= new.items():
            return None
        added[keyword] = [text for name, text in new.items() if name not in old]
    return added
