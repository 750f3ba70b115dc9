"""The audio front end of TensorFlow's keyword spotters: AudioSpectrogram and Mfcc."""

from __future__ import annotations

import math

import numpy as np
import tensorflow as tf

from trtprep.graph.ir import Node
from trtprep.passes.lowerings.fourier import transform
from trtprep.passes.lowerings.tracing import Tensor, constant, fixed, lowering, sizes
from trtprep.passes.refusals import Unsupported

_LOG_FLOOR = 1e-12  # the least energy of a mel band


@lowering("audio features written out", ("AudioSpectrogram", "Mfcc"))
def expand_audio_features(node: Node, x: Tensor, *_: Tensor) -> Tensor:
    """AudioSpectrogram  becomes  frames, a Hann window and a Fourier transform, and Mfcc two products and a log."""
    return _spectrogram(node, x) if node.op == "AudioSpectrogram" else _mfcc(node, x)


def _spectrogram(node: Node, samples: Tensor) -> Tensor:
    """Turn (samples, channels) into (channels, frames, frequencies)."""
    width, stride = node.attrs["window_size"], node.attrs["stride"]
    length, _ = sizes(samples)
    count = (length - width) // stride + 1
    count = max(count, 0) if isinstance(count, int) else tf.maximum(count, 0)
    places = tf.range(count)[:, None] * stride + tf.range(width)
    hann = 0.5 - 0.5 * np.cos(2 * np.pi * np.arange(width) / width)
    frames = tf.gather(tf.transpose(samples), places, axis=1) * hann.astype("float32")
    re, im = transform("RFFT", frames, tf.constant([2 ** math.ceil(math.log2(width))]))
    power = re * re + im * im
    return power if node.attrs["magnitude_squared"] else tf.sqrt(power)


def _mfcc(node: Node, power: Tensor) -> Tensor:
    """Turn (channels, frames, frequencies) of squared magnitudes into (channels, frames, coefficients)."""
    rate = int(constant(node, 1, "sample rate"))
    bands, count = node.attrs["filterbank_channel_count"], node.attrs["dct_coefficient_count"]
    bins = fixed(sizes(power)[-1], "the number of frequencies")
    energies = tf.matmul(tf.sqrt(power), _mel_filters(node, bins, rate).astype("float32"))
    cosines = np.sqrt(2 / bands) * np.cos(np.pi / bands * np.outer(np.arange(bands) + 0.5, np.arange(count)))
    return tf.matmul(tf.math.log(tf.maximum(energies, _LOG_FLOOR)), cosines.astype("float32"))


def _mel(hertz: float | np.ndarray) -> np.ndarray:
    return np.asarray(1127 * np.log1p(hertz / 700))


def _mel_filters(node: Node, bins: int, rate: int) -> np.ndarray:
    """Return each frequency's weight in each band. The bands are triangles, evenly spaced on the mel scale."""
    lowest, highest = node.attrs["lower_frequency_limit"], node.attrs["upper_frequency_limit"]
    hertz_per_bin = rate / 2 / (bins - 1)
    first, last = int(1.5 + lowest / hertz_per_bin), int(highest / hertz_per_bin)
    if last >= bins:
        raise Unsupported(
            f"its upper frequency limit of {highest:g} Hz is past half of its sample rate, {rate}",
            "Give the rate that the model was trained for, with --set if it is an input.",
        )
    corners = np.linspace(_mel(lowest), _mel(highest), node.attrs["filterbank_channel_count"] + 2)
    distances = np.abs(_mel(np.arange(bins) * hertz_per_bin)[:, None] - corners[1:-1]) / (corners[1] - corners[0])
    weights = np.maximum(1 - distances, 0)
    weights[:first] = weights[last + 1 :] = 0
    return np.asarray(weights)
