"""Check that a feed, on the host or on the GPU, has the type of an engine's input."""

from __future__ import annotations

import numpy as np

from trtprep.engine.cuda import Cuda
from trtprep.engine.gpu_feeds import GpuFeed, read_gpu_feed
from trtprep.errors import InputError

Feed = np.ndarray | GpuFeed


def checked_feed(name: str, given: object, dtype: np.dtype, gpu: Cuda) -> Feed:
    """Return the feed in a form that can be copied. Refuse it if its values don't fit the input's type."""
    feed: Feed = read_gpu_feed(name, given, gpu) or np.asarray(given)
    if isinstance(feed, GpuFeed):
        if feed.dtype != dtype:
            raise InputError(
                f"'{name}' is {feed.dtype}, and the engine takes {dtype}. An array on the GPU is not cast.",
                f"Cast it first, as with `array.astype('{dtype}')` or `tensor.to(torch.{dtype})`.",
            )
    elif not _can_cast(feed, dtype):
        raise InputError(f"the {feed.dtype} values for '{name}' don't fit its type, {dtype}.", f"Feed {dtype}.")
    return feed


def _can_cast(array: np.ndarray, dtype: np.dtype) -> bool:
    """Any real number may be rounded to a float. An integer or bool input must get the very same values."""
    if array.dtype.kind not in "biuf":
        return False
    if dtype.kind == "f" or array.dtype == dtype:
        return True
    with np.errstate(invalid="ignore"):
        return np.array_equal(array, array.astype(dtype))
