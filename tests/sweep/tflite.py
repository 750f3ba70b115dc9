"""Make a .tflite file of one case with TFLite's converter, and judge its conversion against the interpreter."""

from __future__ import annotations

import pickle
import re
import zlib
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from trtprep.errors import first_line
from trtprep.sources.tflite.ops.custom import FLEX

from tests.sources.tflite.support import interpreted, ops_in
from tests.sweep.judge import (
    Arrays,
    Converter,
    Traced,
    Verdict,
    convert_and_compare,
    run_tensorflow,
    samples_of,
    traced,
)
from tests.sweep.rows import Case, Input

# TFLite has two answers to some cases, which are counted apart. Its own sums, products and quotients end at the largest
# float, and XNNPACK's don't. And its kernels round a number that is halfway between two steps either way.
OVERFLOWS = "but for an infinity where the interpreter has the largest float"
AS_DELEGATE = "only by the answers of XNNPACK, the default delegate"
OFF_TIES = "only once the inputs are moved off the ties of a quantisation"


class Reference(NamedTuple):
    """The ops in a case's file and the answers for its samples, or else why TFLite can't do the case."""

    failure: str = ""
    ops: frozenset[str] = frozenset()
    wanted: list[Arrays] | None = None


def has_flex(ops: frozenset[str]) -> bool:
    return any(name.startswith(FLEX) for name in ops)


def key_of(case: Case, position: int) -> str:
    """Return the name of a case's files. Two rows may print alike, and an edit to the table moves the rows."""
    without_addresses = re.sub(r"0x\w*", "", str(case))
    return f"{position}-{zlib.crc32(without_addresses.encode()):08x}"


def judge_file(case: Case, convert: Converter, path: Path) -> Verdict:
    """`path` is where the case's .tflite file is kept. The verdict's ops are the file's."""
    reference = stored_reference(path) or _new_reference(case, path)
    if reference.wanted is None:
        return Verdict("invalid", reference.failure)
    verdict = convert_and_compare(path, case, convert, reference.wanted)
    if verdict.word == "wrong" and not has_flex(reference.ops):
        unbounded = [list(map(_with_infinities, arrays)) for arrays in reference.wanted]
        if convert_and_compare(path, case, convert, unbounded).word == "correct":
            verdict = Verdict("correct", OVERFLOWS)
        elif _agrees(case, convert, path, delegates=True):
            verdict = Verdict("correct", AS_DELEGATE)
        elif "QUANTIZE" in reference.ops and _agrees(_off_ties(case), convert, path):
            verdict = Verdict("correct", OFF_TIES)
    return verdict._replace(ops=reference.ops)


def _with_infinities(array: np.ndarray) -> np.ndarray:
    if array.dtype != np.float32:
        return array
    return np.where(np.abs(array) == np.finfo("float32").max, np.copysign(np.inf, array), array)


def _agrees(case: Case, convert: Converter, path: Path, delegates: bool = False) -> bool:
    try:
        wanted = interpreted(path.read_bytes(), *samples_of(case), delegates=delegates)
    except RuntimeError:
        return False
    return convert_and_compare(path, case, convert, wanted).word == "correct"


def _off_ties(case: Case) -> Case:
    def moved(each: Input) -> Input:
        return replace(each, values=lambda random, shape: np.add(each.values(random, shape), 1e-5))

    return replace(case, arguments=tuple(moved(each) if isinstance(each, Input) else each for each in case.arguments))


def stored_reference(path: Path) -> Reference | None:
    stored = path.with_suffix(".pickle")
    return pickle.loads(stored.read_bytes()) if stored.exists() else None


def _new_reference(case: Case, path: Path) -> Reference:
    stored = path.with_suffix(".pickle")
    stored.write_bytes(pickle.dumps(Reference("TFLite ends the process")))  # which stands, if it does
    try:
        function = traced(case)
        content = _converted(function)
        path.write_bytes(content)
        ops, samples = frozenset(ops_in(content)), samples_of(case)
        if has_flex(ops):  # the interpreter has no Flex delegate
            reference = Reference("", ops, [run_tensorflow(function, sample) for sample in samples])
        else:
            reference = Reference("", ops, interpreted(content, *samples))
    except Exception as error:
        reference = Reference(first_line(error))
    stored.write_bytes(pickle.dumps(reference))
    return reference


def _converted(function: Traced) -> bytes:
    """The converter takes a Flex op only where it has no builtin. With no owner, it keeps the tensors' order."""
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function])
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS, tf.lite.OpsSet.SELECT_TF_OPS]
    try:
        return converter.convert()
    except Exception:  # such as for a tensor list whose elements have an open size
        converter._experimental_lower_tensor_list_ops = False
        return converter.convert()
