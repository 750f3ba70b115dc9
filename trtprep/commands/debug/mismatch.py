"""Find the first tensor in which a stage's result differs from the source."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from trtprep.commands.debug.model import Mismatch
from trtprep.export.exported import Exported
from trtprep.freeze.lookup import shortest_name
from trtprep.graph.model import Model
from trtprep.sources.nodes import Ref
from trtprep.tfbridge.kernels import RunError
from trtprep.validate.compare import compare
from trtprep.validate.runners import Results, run_graph, run_onnx
from trtprep.validate.samples import Sample
from trtprep.validate.ties import Ties
from trtprep.validate.validator import Validator

_AT_A_TIME = 100  # tensors


class Readable(NamedTuple):
    """The source's tensors that a stage's result holds, in running order, and how to read some of them from it."""

    names: list[str]
    read: Callable[[Sequence[str]], Results]


def locate_mismatch(readable: Readable, ties: Ties, validator: Validator, mismatch: Mismatch) -> None:
    """Compare the inner tensors with the source's in running order, and record the first that differs in `mismatch`.

    Only tensors that the stage's result already holds are read, so what runs is what failed its check.
    """
    oracle = validator.oracle
    if not (oracle.reference and oracle.answers):
        return
    try:
        stepwise = ties.op_by_op(oracle.reference, oracle.samples, validator.tolerance)
    except RunError as error:
        mismatch.detail = f"the inner tensors can't be read: {error}"
        return
    if stepwise and stepwise.at_fault:
        mismatch.tensor, mismatch.op = stepwise.at_fault.ref.short, stepwise.at_fault.op
        mismatch.detail = stepwise.check.detail
        return
    runtime = oracle.reference.runtime
    oracle = stepwise.oracle if stepwise else oracle
    nodes = validator.selection.nodes
    for start in range(0, len(readable.names), _AT_A_TIME):
        names = readable.names[start : start + _AT_A_TIME]
        try:
            wanted = oracle.inner(names)
            found = readable.read(names)
        except RunError as error:
            mismatch.detail = f"the inner tensors can't be read: {error}"
            return
        for name, gots in zip(names, found):
            wants = wanted[name]
            check = compare(name, "inner", wants, gots, validator.tolerance)
            if check.status == "failed" and not _is_widened(np.asarray(wants[0]).dtype, gots[0].dtype):
                ref = Ref.parse(name)
                mismatch.tensor = shortest_name(ref, nodes)
                mismatch.op = (runtime and runtime.op_giving(ref)) or nodes[ref.node].op
                mismatch.detail = check.detail
                return


def _is_widened(in_source: np.dtype, in_result: np.dtype) -> bool:
    """A narrow integer is carried in a wider type and wraps only after this tensor, so here it may rightly differ."""
    return in_source.itemsize < np.dtype("int32").itemsize and in_source != in_result


def tensors_in_graph(model: Model, samples: Sequence[Sample], seconds: float) -> Readable:
    values = {}
    for node in model.graph.members:
        for value in node.outputs:
            if value.source and value.uses and value.dtype not in ("variant", "resource") and node.op != "State":
                values[value.source] = value
    # A constant can differ only if a pass computed it.
    values = {name: value for name, value in values.items() if value.op != "Const" or value.is_replacement}

    def read(names: Sequence[str]) -> Results:
        return run_graph(model, samples, [values[name] for name in names], seconds)

    return Readable(list(values), read)


def tensors_in_onnx(exported: Exported, model: Model, samples: Sequence[Sample]) -> Readable:
    by_source = exported.onnx.source_tensors()

    def read(names: Sequence[str]) -> Results:
        wanted = [by_source[name] for name in names]
        results = run_onnx(exported.path, model, samples, [held.tensor.name for held in wanted], has_inner=True)
        return [
            [array.transpose(held.order) if held.order else array for array in arrays]
            for held, arrays in zip(wanted, results)
        ]

    return Readable(list(by_source), read)
