"""Write options as the flags of a command, for a report, a recipe's runs or a piece of advice."""

from __future__ import annotations

import json
import os
import shlex
import string
from collections.abc import Iterable, Mapping

import numpy as np

from trtprep.options.frames import read_frames
from trtprep.options.option import Option
from trtprep.options.shapes import Range, format_shape
from trtprep.options.table import FLAGS, Keywords

_PLAIN_BYTES = f"{string.ascii_letters}{string.digits}/._- ".encode()


def command_for(verb: str, model: str, keywords: Keywords, out_dir: str | None = None) -> list[str]:
    """Return the words of a whole command."""
    words = ["trtprep", verb, _not_like_a_flag(model)]
    if out_dir:
        words += ["-o", _not_like_a_flag(out_dir)]
    return words + as_arguments(keywords)


def shell_text(words: Iterable[str]) -> str:
    """Join words so that they can be pasted into a shell, even a path that holds a tab or bytes that are not UTF-8."""
    return " ".join(shlex.quote(word) if word.isprintable() else _as_escapes(word) for word in words)


def _as_escapes(word: str) -> str:
    """Quote a word as $'caf\\xe9', which bash and zsh read."""
    letters = [chr(byte) if byte in _PLAIN_BYTES else f"\\x{byte:02x}" for byte in os.fsencode(word)]
    return f"$'{''.join(letters)}'"


def as_arguments(keywords: Keywords) -> list[str]:
    """Return the flags that mean the same as these keywords."""
    words = []
    for option in FLAGS.values():
        value = keywords.get(option.keyword)
        if value is None:
            continue
        if option.is_switch:
            if bool(value) != option.is_on_by_default:
                words.append(option.flag)
            continue
        texts = _texts(option, value)
        if not option.repeats:
            texts = [",".join(texts)]
        for text in texts:
            # argparse would take a separate word with a leading minus for a flag.
            words += [f"{option.flag}={text}"] if text.startswith("-") else [option.flag, text]
    return words


def entries_of(keyword: str, keywords: Keywords) -> dict[str, str]:
    """Return the text of each entry of a repeatable flag, by the name that it is about, however it was given."""
    option, given = FLAGS[keyword], keywords.get(keyword)
    if given is None:
        return {}
    read = option.read(option.flag, given)
    assert isinstance(read, Iterable)  # a mapping by name, or names
    return dict(zip(read, _texts(option, read), strict=True))


def _not_like_a_flag(path: str) -> str:
    return f"./{path}" if path.startswith("-") else path


def _texts(option: Option, value: object) -> list[str]:
    if option.repeats_tables:
        tables = value if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else [value]
        return [",".join(_entries(option, each)) for each in tables]
    if option.keyword == "frame":  # which may be one shape with no name
        return [f"{name}={shape}" if name else str(shape) for name, shape in read_frames(option.flag, value).items()]
    return _entries(option, value)


def _entries(option: Option, value: object) -> list[str]:
    if isinstance(value, Mapping):
        return [name if each is None else f"{name}={_entry(option, each)}" for name, each in value.items()]
    if isinstance(value, Iterable) and not isinstance(value, str | os.PathLike):
        return list(map(str, value))
    return [str(value)]


def _entry(option: Option, value: object) -> str:
    """Return the right side of NAME=VALUE."""
    if isinstance(value, str | Range):
        return str(value)
    if option.keyword in ("input", "profile") and isinstance(value, Iterable):
        return format_shape(value)
    return json.dumps(np.asarray(value).tolist(), separators=(",", ":"), default=str)
