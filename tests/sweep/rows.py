"""The vocabulary of the table: rows, the choices that multiply them, and inputs with awkward values."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import inspect
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike
from tensorflow.compiler.tf2xla.python import xla

Values = Callable[[np.random.Generator, tuple[int, ...]], ArrayLike]
Operation = Callable[..., object]  # takes a row's arguments, and returns a tensor or a nest of tensors

# TensorFlow 2.15 comes with Keras 2 under the name `keras`, so there both kinds of row use that.
_KERAS_MODULES = {"keras": "keras", "keras2": "keras" if tf.__version__.startswith("2.15.") else "tf_keras"}


class Each:
    """Stands for each of these choices in turn. Several in one row multiply."""

    def __init__(self, *choices: object) -> None:
        self.choices = choices


@dataclass(frozen=True)
class Open:
    """A dimension that the graph leaves open, with its size in each of the two samples."""

    first: int
    second: int

    @property
    def sizes(self) -> tuple[int, int]:
        return self.first, self.second

    def __repr__(self) -> str:
        return "?"


N, H, W = Open(3, 1), Open(7, 10), Open(9, 6)
BOTH = Each(False, True)
PADDINGS = Each("SAME", "VALID")
FLOATS = Each("float32", "float16", "float64")
INDICES = Each("int32", "int64")
NUMBERS = Each("float32", "float16", "int32", "int64", "uint8")
MOVED = Each("float32", "int32", "bool", "uint8", "int16")


@dataclass(frozen=True)
class Input:
    """A tensor that is fed at run time. Without a dtype it takes the row's."""

    shape: tuple[int | Open, ...]
    values: Values
    dtype: str | None = None

    def sample(self, turn: int, position: int) -> np.ndarray:
        """Return the values of the first (turn 0) or second sample. `position` makes a case's inputs differ."""
        shape = tuple(size.sizes[turn] if isinstance(size, Open) else size for size in self.shape)
        array = np.asarray(self.values(np.random.default_rng([turn, position]), shape))
        dtype = tf.as_dtype(self.dtype)
        if dtype.is_bool:
            return np.asarray(array > 0)
        if dtype.is_integer and array.dtype.kind == "f":  # wide enough to overflow 8 bits
            array = (array * 20).astype("int64")
        return np.asarray(array.astype(dtype.as_numpy_dtype))

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def x(*shape: int | Open, dtype: str | None = None) -> Input:
    """Return the usual input: ordinary numbers mixed with negatives, zeros, halves and ties."""

    def values(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        special = random.choice([0, 0, 1, -1, 0.5, -0.5, 1.5, -2.5, 3], shape)
        return np.where(random.random(shape) < 0.4, special, random.standard_normal(shape) * 2)

    return Input(shape, values, dtype)


def between(low: float, high: float, *shape: int | Open, dtype: str | None = None) -> Input:
    return Input(shape, lambda random, shape: random.uniform(low, high, shape), dtype)


def ints(low: int, high: int, *shape: int | Open, dtype: str | None = "int32") -> Input:
    return Input(shape, lambda random, shape: random.integers(low, high, shape), dtype)


def among(choices: Sequence[float], *shape: int | Open, dtype: str | None = None) -> Input:
    return Input(shape, lambda random, shape: random.choice(choices, shape), dtype)


def exactly(values: ArrayLike, dtype: str | None = None) -> Input:
    return Input(np.shape(values), lambda random, shape: values, dtype)


# Neighbours that a detour through float32 would merge.
LARGE = ints(2**26, 2**26 + 4, N, 8, dtype=None)


def weights(*shape: int) -> np.ndarray:
    return (np.random.default_rng(shape).standard_normal(shape) * 0.5).astype("float32")


@dataclass(frozen=True, eq=False)
class Case:
    """One graph: an op with one combination of a row's choices. Each `Input` among the arguments is fed."""

    op: str
    function: Operation
    arguments: tuple[object, ...]
    options: dict[str, object]
    refused: bool
    atol: float

    @property
    def expected(self) -> str:
        """The word of the verdict that the case must get."""
        return "refused" if self.refused else "correct"

    @property
    def inputs(self) -> list[Input]:
        return [argument for argument in self.arguments if isinstance(argument, Input)]

    def call(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        given = iter(tensors)
        arguments = [next(given) if isinstance(argument, Input) else argument for argument in self.arguments]
        return tf.nest.flatten(self.function(*arguments, **self.options))

    def __str__(self) -> str:
        def shown(value: object) -> str:
            return f"const{list(value.shape)}" if isinstance(value, np.ndarray) else repr(value)[:40]

        options = [f"{name}={shown(value)}" for name, value in self.options.items()]
        return f"{self.op}({', '.join([*map(shown, self.arguments), *options])})"


def one_of_each_op(cases: Iterable[Case]) -> list[Case]:
    """Return each op's last case that must work, and its last that must be refused."""
    last = {(case.op, case.refused): case for case in cases}
    return list(last.values())


def row(
    names: str,
    *arguments: object,
    via: Operation | None = None,
    dtypes: Each | str = "float32",
    refused: bool = False,
    atol: float = 1e-5,
    **options: object,
) -> Iterator[Case]:
    """Yield a case for each name and each combination of choices.

    A name is a raw op ("Abs"), a function below `tf` ("math.abs"), one of XLA's ("xla.dynamic_slice") or a Keras layer
    ("keras.Dense", "keras2.Dense"). `via` takes that callable and the arguments, for ops that need others around them.
    """
    for name in names.split():
        function = functools.partial(via, _named(name)) if via else _named(name)
        for dtype, chosen_arguments, chosen_options in itertools.product(
            _choices(dtypes), _combinations(arguments), _combinations(options.values())
        ):
            typed_arguments = tuple(_typed(value, dtype) for value in chosen_arguments)
            typed_options = {key: _typed(value, dtype) for key, value in zip(options, chosen_options)}
            yield Case(name, function, typed_arguments, typed_options, refused, atol)


def _choices(entry: object) -> tuple[object, ...]:
    return entry.choices if isinstance(entry, Each) else (entry,)


def _combinations(entries: Iterable[object]) -> Iterator[tuple[object, ...]]:
    return itertools.product(*map(_choices, entries))


def _typed(value: object, dtype: str) -> object:
    """Give the row's dtype to an input that has none."""
    if isinstance(value, Input) and not value.dtype:
        return dataclasses.replace(value, dtype=dtype)
    return value


def _named(name: str) -> Operation:
    if name.startswith("xla."):
        return getattr(xla, name.removeprefix("xla."))
    """Return the Keras layer, TensorFlow function or raw op that a row's name stands for."""
    library, _, rest = name.partition(".")
    if library in _KERAS_MODULES:
        return functools.partial(_layer, library, rest)
    if rest:
        return operator.attrgetter(name.removeprefix("tf."))(tf)
    return functools.partial(_raw_op, getattr(tf.raw_ops, name))


def _raw_op(op: Operation, /, *arguments: object, **attrs: object) -> object:
    """Call a raw op, which takes its arguments only by keyword."""
    by_keyword = dict(zip(inspect.signature(op).parameters, arguments))
    return op(**by_keyword, **attrs)


def _layer(library: str, name: str, *inputs: object, call: dict[str, object] | None = None, **config: object) -> object:
    """Call a layer. `config` values that are callable get the library's layers, to make inner layers with."""
    keras = importlib.import_module(_KERAS_MODULES[library])
    made = tf.compat.v1.get_default_graph().made  # what earlier traces of this case made: see judge.traced
    if "layer" not in made:
        with tf.init_scope():
            keras.utils.set_random_seed(0)
            settings = {key: value(keras.layers) if callable(value) else value for key, value in config.items()}
            made["layer"] = getattr(keras.layers, name)(**settings)
    return made["layer"](*inputs, **(call or {}))
