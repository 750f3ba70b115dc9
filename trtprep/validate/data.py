"""Read the feeds and expected outputs that the user gives with --data and --eval-data."""

from __future__ import annotations

import contextlib
import functools
import math
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trtprep.errors import InputError, first_line, listing, suggestion
from trtprep.freeze.frozen import Frozen
from trtprep.graph.model import Model
from trtprep.options.shapes import format_shape
from trtprep.options.table import Options
from trtprep.passes.tied_sizes.outputs import output_sizes
from trtprep.sources.nodes import Ref
from trtprep.validate.columns import Column, columns_in_archive
from trtprep.validate.dataset import Batching, Dataset

_HOW_TO_SAVE = 'Write it with numpy.savez(path, **{"in/NAME": feed, "out/NAME": expected}).'
_OF_A_LATER_PROFILE = re.compile(r"profile\d+/(in|out)/")  # golden.npz has these beside its first sample
# Large rows go in small batches, whatever the engine takes, since a batch is held with its inner tensors.
_LARGE_ROW, _BATCH_OF_LARGE_ROWS = 1024, 8


class Given(NamedTuple):
    data: Dataset | None
    eval_data: Dataset | None


def read_given(frozen: Frozen, options: Options, scratch: Path) -> Given:
    """Open what the user gave, and refuse what does not fit the model. Large arrays go to files in `scratch`."""
    bindings = frozen.selection.bindings
    bound = [
        *(name for name, ref in frozen.source.inputs.items() if ref in bindings),
        *(Ref.parse(name).short for name in options.bindings),
        *(ref.short for ref in bindings),
    ]

    def read(flag: str, path: Path | None) -> Dataset | None:
        if path is None:
            return None
        if path.is_dir():
            from trtprep.validate.images import read_images  # most runs need no Pillow

            columns = read_images(flag, path, frozen.model, options.pixels, scratch)
        else:
            with _archive_errors_explained(flag, path):
                columns = columns_in_archive(path, scratch)
        return _dataset(flag, columns, frozen.model, bound)

    return Given(read("--data", options.data), read("--eval-data", options.eval_data))


def feed_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    """Return the shape of each array in an .npz file, by the name of the input that it would feed."""
    with _archive_errors_explained("--data", path), np.load(path) as file:
        return {key.removeprefix("in/").removesuffix(":0"): np.shape(file[key]) for key in file}


@contextlib.contextmanager
def _archive_errors_explained(flag: str, path: Path) -> Iterator[None]:
    try:
        if not zipfile.is_zipfile(path):
            raise InputError(f"{flag}: '{path}' is not an .npz file, or it is truncated.", _HOW_TO_SAVE)
        yield
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{flag}: can't read '{path}' ({first_line(error)}).", _HOW_TO_SAVE) from None


def _dataset(flag: str, columns: dict[str, Column], model: Model, bound: Collection[str]) -> Dataset:
    """Feeds for `bound` inputs are ignored."""
    feeds: dict[str, Column] = {}
    expected: dict[str, Column] = {}
    for key, column in columns.items():
        if _OF_A_LATER_PROFILE.match(key) and key not in model.inputs:
            continue
        is_output = key.startswith("out/") and key not in model.inputs
        name = key if key in model.inputs else key.removeprefix("out/" if is_output else "in/")
        name = name.removesuffix(":0")
        known, found = (model.outputs, expected) if is_output else (model.inputs, feeds)
        if name in known:
            found[name] = column
        elif is_output or name not in bound:
            role = "output" if is_output else "input"
            remedy = suggestion(name, known) or f"Its {role}s are {listing(known)}. {_HOW_TO_SAVE}"
            raise InputError(f"{flag}: '{key}' is not an {role} of the model.", remedy)
    if lacking := [name for name in model.inputs if name not in feeds]:
        raise InputError(f"{flag} has no feed for {listing(lacking)}.", _HOW_TO_SAVE)
    for name, column in feeds.items():
        feeds[name] = column.converted(functools.partial(as_dtype, name, dtype=model.inputs[name].dtype, flag=flag))
    errors = []
    for profile in model.profiles():
        dataset = _in_batches(feeds, expected, profile)
        try:
            _check_batches(flag, dataset, profile)
            return dataset
        except InputError as error:
            errors.append(error)
    causes = dict.fromkeys(error.cause for error in errors)
    if len(causes) == 1:
        raise errors[0]
    lines = [f"  profile {number}: {error.cause.removeprefix(f'{flag}: ')}" for number, error in enumerate(errors)]
    raise InputError("\n".join([f"{flag} fits no profile:", *lines]), "Change the data, or a --profile.")


def _check_batches(flag: str, dataset: Dataset, model: Model) -> None:
    for sample in dataset:  # reading them refuses values that don't fit, now and not after minutes of work
        shapes = {name: array.shape for name, array in sample.feeds.items()}
        for name, shape in shapes.items():
            _check_shape(flag, name, shape, dataset.feeds[name].shape, model)
        if broken := model.sizes.broken_tie(shapes):
            remedy = "Change the data. If an axis of 1 is meant to broadcast, give it a size of its own with --input."
            raise InputError(f"{flag}: {broken}.", remedy)


def as_dtype(name: str, array: np.ndarray, dtype: str, flag: str = "--data") -> np.ndarray:
    if dtype == "string":
        return array.astype(object)
    if array.dtype == dtype:
        return array
    if array.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            converted = array.astype(dtype)
        if "float" in dtype or np.array_equal(array, converted):
            return converted
    raise InputError(
        f"{flag}: the {array.dtype} values for '{name}' don't fit its type, {dtype}.", f"Save them as {dtype}."
    )


def _in_batches(feeds: dict[str, Column], expected: dict[str, Column], model: Model) -> Dataset:
    """Split the rows into batches that the profile takes, if every array has the same number of rows."""
    axes = _later_batch_axes(model)
    batched = [name for name, each in feeds.items() if each.shape and len(each.shape) == model.inputs[name].rank]
    columns = {name: feeds[name] for name in batched} | expected
    counts = {next(iter(each.shape[axes.get(name, 0) :]), 0) for name, each in columns.items()}
    ranges = [sizes for name in batched if (sizes := model.ranges[name][axes.get(name, 0)])]
    if len(counts) != 1 or 0 in counts or not ranges:
        return Dataset(feeds, expected, None, np.arange(1))
    count = counts.pop()
    least, most = max(1, *(each.min for each in ranges)), min(each.max for each in ranges)
    if most < least:  # the leading axes are no batches, and are equally long by chance
        return Dataset(feeds, expected, None, np.arange(1))
    row_size = max(math.prod(feeds[name].shape) // count for name in batched)
    # Expected outputs may depend on which rows were run together.
    size = min(most, max(least, _BATCH_OF_LARGE_ROWS)) if row_size >= _LARGE_ROW and not expected else most
    # The elements of a vector, such as sound, mean nothing singly.
    is_vector = all(len(feeds[name].shape) == 1 for name in batched)
    batching = Batching(frozenset(batched), least, size, unit=most if is_vector else least, axes=axes)
    return Dataset(feeds, expected, batching, np.arange(count))


def _later_batch_axes(model: Model) -> dict[str, int]:
    """Return the axis of each input and output that has the batch, as a cache may, but not as its first axis."""
    batch = model.sizes.batch
    if batch is None or not any(position and total == batch for (_, position), total in model.sizes.axes.items()):
        return {}
    axes = {**model.sizes.axes, **output_sizes(model)}
    firsts = {name: position for (name, position), total in sorted(axes.items(), reverse=True) if total == batch}
    return {name: position for name, position in firsts.items() if position}


def _check_shape(flag: str, name: str, shape: tuple[int, ...], whole: tuple[int, ...], model: Model) -> None:
    ranges = model.ranges.get(name, (None,) * len(shape))
    fits = all(size >= 1 if sizes is None else sizes.min <= size <= sizes.max for size, sizes in zip(shape, ranges))
    if len(ranges) != len(shape) or not fits:
        raise InputError(
            f"{flag}: '{name}' is {format_shape(whole)}, but the input takes {format_shape(ranges)}.",
            "Add the batch axis." if len(shape) == len(ranges) - 1 else "Change the data, or the shape with --input.",
        )
