"""The numbers of INT8: each tensor's scale, each layer's weights as bytes, and the bias that makes up for rounding."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx

from trtprep.precision.int8.balance import Balanced, Smoothing
from trtprep.precision.int8.layers import Layer
from trtprep.precision.int8.placement import Placement
from trtprep.precision.int8.statistics import Statistics
from trtprep.precision.int8.thresholds import LEVELS, threshold
from trtprep.precision.int8.trained import step_over_trained_range, steps_of_levels, trained_step
from trtprep.precision.store import Store
from trtprep.precision.wiring import Wiring

_HALF = np.finfo("float16")
_MOST_SHARED_RATIO = 4  # between two scales that become one; more would cost over two bits
_ON_A_LEVEL = 0.15  # steps; a weight this near to one, as training for INT8 leaves it, always stays there
_SURE = 2  # standard errors, beyond which a mean over the sample is no chance


class Quantised(NamedTuple):
    """A layer's weights in INT8."""

    values: onnx.TensorProto  # as bytes, or as floats for a TensorRT that rounds them itself
    steps: np.ndarray  # one for each output channel


class Scales:
    """Everything is worked out from the statistics, once, however many trials ask for it.

    With `as_bytes`, weights are stored in INT8 and scales are numbers that FP16 holds.
    With `keeps_ranges`, each clip is a full-integer model's range, and gives the scale.
    """

    def __init__(
        self, balanced: Balanced, layers: Mapping[str, Layer], as_bytes: bool, store: Store, keeps_ranges: bool = False
    ) -> None:
        self.keeps_ranges = keeps_ranges
        self.balanced, self.layers, self.as_bytes = balanced, layers, as_bytes
        self.wiring, self.store = Wiring(balanced.model), store
        self.step_of = functools.cache(self._step_of)
        self.weights = functools.cache(self._weights)
        self.lost_by_centring = functools.cache(self._lost_by_centring)
        self.mean_error = functools.cache(self._mean_error)

    def smoothing(self, layer: Layer) -> Smoothing | None:
        return None if layer.is_convolution else self.balanced.smoothing.get(layer.input)

    def steps(self, placement: Placement, method: str) -> dict[str, float]:
        """Return the scale of each quantised tensor, as it is when no layer smooths it."""
        steps = {name: self.step_of(name, method, False) for name in placement.calibrated}
        leaders: dict[str, str] = {}

        def leader(name: str) -> str:
            while name in leaders:
                name = leaders[name]
            return name

        for result, source in placement.ties:  # from the outputs up, so each result has its scale
            result, source = leader(result), leader(source)
            low, high = sorted((steps[result], steps.get(source, steps[result])))
            is_trained = source in steps and trained_step(source, self.wiring) is not None
            if result != source and high <= low * _MOST_SHARED_RATIO and not is_trained:
                leaders[source], steps[result] = result, high
        return {name: steps[leader(name)] for name in placement.edges.values()}

    def _statistics(self, tensor: str, is_smoothed: bool) -> Statistics:
        statistics = self.balanced.statistics[tensor]
        return statistics.mapped(*self.balanced.smoothing[tensor]) if is_smoothed else statistics

    def _step_of(self, tensor: str, method: str, is_smoothed: bool) -> float:
        step = trained_step(tensor, self.wiring)
        if not step and self.keeps_ranges:
            step = step_over_trained_range(tensor, self.wiring)
        step = step or threshold(self._statistics(tensor, is_smoothed), method) / LEVELS
        return float(self._usable(np.array([step], "float32"))[0])

    def _usable(self, steps: np.ndarray) -> np.ndarray:
        """Return positive scales. They are rounded up to FP16's numbers, unless FP16's rules rule the tensor out."""
        steps = np.where(steps > 0, steps, steps.max() or 1).astype("float32")
        if not (self.as_bytes and _HALF.smallest_subnormal < steps.max() < _HALF.max):
            return steps
        halves = steps.astype("float16")
        return np.where(halves < steps, np.nextafter(halves, _HALF.max), halves).astype("float32")

    def _kernel(self, layer: Layer) -> np.ndarray:
        kernel = layer.kernel(self.wiring, self.store)
        smoothing = self.smoothing(layer)
        return kernel / layer.by_input(smoothing.factors) if smoothing else kernel

    def _lost_by_centring(self, name: str) -> np.ndarray | None:
        """Return what each output channel lacks because its input was centred, if it was."""
        layer = self.layers[name]
        smoothing = self.smoothing(layer)
        if not (smoothing and smoothing.centres.any()):
            return None
        return np.asarray(layer.kernel(self.wiring, self.store)[0, :, :, 0] @ smoothing.centres)

    def _weights(self, name: str) -> Quantised:
        layer = self.layers[name]
        kernel = self._kernel(layer)
        channels = kernel.reshape(kernel.shape[0] * kernel.shape[1], -1)
        steps = self._usable(steps_of_levels(channels, np.abs(channels).max(1) / LEVELS))
        levels = _weight_levels(kernel, layer.by_output(steps))
        values = levels.astype("int8") if self.as_bytes else levels * layer.by_output(steps)
        return Quantised(self.store.tensor(f"{name}#weights", layer.as_weights(values)), steps)

    def _mean_error(self, name: str, step: float) -> np.ndarray | None:
        """Return how far rounding moves the mean of each output channel, if that is known."""
        layer = self.layers[name]
        statistics = self._statistics(layer.input, self.smoothing(layer) is not None)
        if layer.kind == "ConvTranspose" or statistics.axis != layer.channel_axis or not statistics.count:
            return None
        errors = _levels(statistics.sample, step) * step - statistics.sample
        shift = errors.mean(0)
        shift[np.abs(shift) * np.sqrt(len(errors)) < _SURE * errors.std(0)] = 0
        kernel, steps = self._kernel(layer), layer.by_output(self.weights(layer.owner).steps)
        rounded = _weight_levels(kernel, steps) * steps
        means, shift = (layer.by_input(each.astype("float32")) for each in (statistics.means, shift))
        return np.asarray(((rounded - kernel) * means + rounded * shift).sum((2, 3)).ravel())


def _levels(values: np.ndarray, steps: np.ndarray | float) -> np.ndarray:
    return np.asarray(np.rint(values / steps).clip(-LEVELS - 1, LEVELS))


def _weight_levels(kernel: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Round so that the errors of each window's taps nearly cancel, since neighbouring pixels are much alike.

    The taps that were the closest calls are rounded the other way, as many as that takes.
    """
    levels = _levels(kernel, steps)
    if kernel.shape[3] == 1:
        return levels
    errors = kernel / steps - levels
    lacking = np.rint(errors.sum(3, keepdims=True))
    places = np.argsort(np.argsort(-errors * np.sign(lacking), 3), 3)
    is_turned = (places < np.abs(lacking)) & (np.abs(errors) > _ON_A_LEVEL)
    return np.asarray((levels + np.sign(lacking) * is_turned).clip(-LEVELS - 1, LEVELS))
