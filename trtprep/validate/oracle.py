"""The samples of one conversion, and the reference's answers for them."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from trtprep.errors import ConversionError, listing
from trtprep.graph.model import Model
from trtprep.sources.nodes import Ref
from trtprep.sources.source import Arrays
from trtprep.tfbridge.kernels import RunError
from trtprep.validate.probes import LONG_SUM
from trtprep.validate.reference import Reference, Run
from trtprep.validate.samples import STYLES, Sample, Style, candidate_samples
from trtprep.validate.step_bound import PastTheBound


class EndlessLoop(ConversionError):
    def __init__(self, loops: Sequence[str], seconds: float) -> None:
        super().__init__(
            f"the source did not finish a sample in {seconds:g} s: the loop {listing(loops, 3)} may never end on it.",
            "Give inputs on which it ends with --data FILE.npz, allow longer with --timeout, or add --no-validate.",
        )


# Equal float32 terms, added one by one, are off by up to 2**-26 of the sum for each. Checks allow 4 times a nudge.
_ERROR_OF_A_TERM = 2**-28


def nudge(feeds: Arrays, reference: Reference) -> Arrays:
    """Return the feeds with every float but 0 moved in its last bits, where the source takes floats."""
    random = np.random.default_rng(0)
    nudged = dict(feeds)
    for name, array in feeds.items():
        edge = reference.selection.edges.get(name)
        if edge and "int" not in edge.dtype and (array.dtype.kind == "f" or edge.steps):
            nudged[name] = _with_other_last_bits(array.astype("float32") if edge.steps else array, random)
    return nudged


def _with_other_last_bits(array: np.ndarray, random: np.random.Generator) -> np.ndarray:
    steps = random.choice([-16, 16], array.shape) * (array != 0)
    return np.asarray(array + np.spacing(array) * steps, array.dtype)


def _in_another_order(sums: np.ndarray, term_count: int, random: np.random.Generator) -> np.ndarray:
    """Equal terms, as in a picture's padding, are all rounded the same way, so the error grows with their number."""
    errors = random.choice([-1, 1], np.shape(sums)) * term_count * _ERROR_OF_A_TERM
    return np.asarray(sums * (1 + errors), "float32")


class Oracle:
    """`answers` has the outputs for each sample. It is None, with a reason, if TensorFlow can't give them here."""

    def __init__(self, reference: Reference | None, samples: Sequence[Sample], reason: str = "") -> None:
        self.reference = reference
        self.samples = list(samples)
        self.answers: list[Arrays] | None = None
        self.reason = reason
        self.note = ""
        self.style: Style | None = None  # of the generated samples, if the model took any
        self._inner: dict[str, list[np.ndarray]] = {}

    def ask(self, generate_for: Model | None = None) -> Oracle:
        """Run the reference on the samples, after adding generated ones that it accepts if a model is given."""
        if self.reference is None:
            return self
        try:
            with self.reference.outputs() as run:
                answers = [run(sample.feeds) for sample in self.samples]
                if generate_for:
                    answers += self._add_generated(generate_for, run)
        except PastTheBound as error:
            raise ConversionError(
                f"the source takes more steps than --max-steps allows on a sample of {error.inputs}.",
                "Raise --max-steps. If only generated samples go on for so long, give real ones with --data FILE.npz.",
            ) from None
        except RunError as error:
            if error.is_timeout:
                raise EndlessLoop(self.reference.loops, self.reference.seconds or 0) from None
            if not error.lacks_kernel:
                runner = self.reference.runtime.name if self.reference.runtime else "TensorFlow"
                raise ConversionError(
                    f"{runner} can't run the source model, so there is nothing to check against: {error}.",
                    "Check the input shapes, give real inputs with --data FILE.npz, or add --no-validate.",
                ) from None
            self.reason = f"TensorFlow can't run the source on a CPU ({error})"
        else:
            self.answers = answers or None
            self.reason = "" if answers else "samples can't be made for these inputs, so give some with --data"
        return self

    @functools.cached_property
    def nudged(self) -> Oracle:
        """Return the oracle for these samples with every float moved in its last bits, and pixels after their cast.

        A long sum is moved as well, by as much as adding its terms in another order may move it.
        """
        assert self.reference
        random, casts = np.random.default_rng(0), self.reference.pixels_as_floats
        pixels, term_counts = self.inner(list(casts)), self._long_sums()
        sums = self.inner(list(term_counts))
        samples = []
        for position, sample in enumerate(self.samples):
            moved = {name: _with_other_last_bits(series[position], random) for name, series in pixels.items()}
            for name, counts in term_counts.items():
                moved[name] = _in_another_order(sums[name][position], counts[position], random)
            samples.append(Sample({**nudge(sample.feeds, self.reference), **moved}, {}))
        return Oracle(self.reference.overriding(casts | dict.fromkeys(sums, "float32")), samples).ask()

    def _long_sums(self) -> dict[str, list[int]]:
        """Return, for each sum that is long on some sample, its number of terms on each."""
        assert self.reference
        candidates = self.reference.long_sums
        arrays = self.inner([*candidates, *candidates.values()])
        counts = {
            name: [terms.size // max(result.size, 1) for terms, result in zip(arrays[summed], arrays[name])]
            for name, summed in candidates.items()
        }
        return {name: each for name, each in counts.items() if max(each) >= LONG_SUM}

    def add(self, sample: Sample, answer: Arrays | None = None) -> None:
        """Add a sample to all later checks. The reference is run for its answer, unless that is given."""
        if self.answers is not None:
            self.answers += [answer] if answer else Oracle(self.reference, [sample]).ask().answers or []
        self.samples.append(sample)
        self._inner.clear()
        self.__dict__.pop("nudged", None)

    def later_answers(self, calls: int) -> list[Arrays]:
        """Return the outputs when the model has been given each sample this many times in a row."""
        assert self.reference
        with self.reference.tensors(None, calls=calls) as run:
            return [run(sample.feeds) for sample in self.samples]

    def output(self, name: str) -> list[np.ndarray]:
        return [np.asarray(answer[name]) for answer in self.answers or ()]

    def inner(self, names: Sequence[str]) -> dict[str, list[np.ndarray]]:
        """Return the values of tensors inside the source, for each sample."""
        if new := {name: Ref.parse(name) for name in names if name not in self._inner}:
            assert self.reference
            with self.reference.tensors(new) as run:
                results = [run(sample.feeds) for sample in self.samples]
            self._inner |= {name: [result[name] for result in results] for name in new}
        return {name: self._inner[name] for name in names}

    def settle(self, inner: Mapping[str, list[np.ndarray]]) -> None:
        """Take these as the values of tensors inside the source."""
        self._inner |= inner

    def _add_generated(self, model: Model, run: Run) -> list[Arrays]:
        """Add the samples of the first style on which the model stays finite, and return their answers.

        If there is none and the user gave no samples, take the first style on which the model runs at all.
        """
        chosen: tuple[Style, list[Sample], list[Arrays]] | None = None
        failure: RunError | None = None
        for style, samples in candidate_samples(model):
            try:
                answers = [run(sample.feeds) for sample in samples]
            except RunError as error:
                has_timed_out_before = failure is not None and failure.is_timeout
                if error.is_timeout and (self.samples or has_timed_out_before):
                    break  # each further try would wait as long
                if error.is_timeout or failure is None:
                    failure = error
                continue
            floats = [array for answer in answers for array in answer.values() if array.dtype.kind == "f"]
            if all(np.isfinite(array).all() for array in floats):
                chosen = style, samples, answers
                break
            if chosen is None and not self.samples:
                chosen = style, samples, answers
        if chosen is None:
            if self.samples:
                self.note = "The model did not take generated samples, so only --data was used."
            elif failure:
                raise failure
            return []
        style, samples, answers = chosen
        if style is not STYLES[0]:
            trouble = "passes --max-steps" if isinstance(failure, PastTheBound) else "fails or gives NaN"
            self.note = f"The model {trouble} on signed samples, so it was checked on {style.title}."
        self.style = style
        self.samples += samples
        return answers
