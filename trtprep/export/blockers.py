"""The nodes that can't go into an engine, and the message that lists them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from trtprep.errors import Advice, ConversionError, listing, with_short_names
from trtprep.graph.kinds import ops
from trtprep.graph.model import Model
from trtprep.passes.refusals import KEEP_A_MASK, ON_THE_HOST, Unsupported

_MOST_LISTED = 3  # nodes in one error


class Blocker(NamedTuple):
    name: str
    op: str
    why: Unsupported


class Blocked(ConversionError):
    """These nodes can't go into an engine."""

    def __init__(self, blockers: Sequence[Blocker], remedy: str = "", options: Advice | None = None) -> None:
        super().__init__(describe(blockers, remedy), remedy, options)
        self.blockers = blockers
        self.nodes = [blocker.name for blocker in blockers]


class _Family(NamedTuple):
    names: str
    reason: str
    remedy: str


# Ops that nothing maps and that users often meet.
_FAMILIES = [
    _Family(
        "Unique UniqueV2 UniqueWithCounts UniqueWithCountsV2 ListDiff DenseToDenseSetOperation",
        "the length of its result depends on the data",
        KEEP_A_MASK,
    ),
    _Family(
        "SparseFillEmptyRows RaggedFillEmptyRows",
        "its entries can be followed only into an embedding lookup or a segment sum",
        "Keep the ids in a dense matrix that is padded with -1, and make the sparse tensor just before the lookup.",
    ),
    _Family(
        "CTCBeamSearchDecoder",
        "a beam search keeps a tree of prefixes, which TensorRT can't",
        "Return the logits and search on the host, or decode greedily, which does convert.",
    ),
    _Family(
        "Svd Qr Eig SelfAdjointEig SelfAdjointEigV2 Lu MatrixSquareRoot MatrixLogarithm MatrixSolveLs TridiagonalSolve",
        "TensorRT has no matrix decompositions",
        "Use tf.linalg.solve, inv or cholesky where they serve, or compute it on the host.",
    ),
    _Family(
        """BesselJ0 BesselJ1 BesselK0 BesselK0e BesselK1 BesselK1e BesselY0 BesselY1 Dawsn Expint FresnelCos FresnelSin
        Spence Igamma Igammac Zeta Polygamma Betainc""",
        "TensorRT lacks this special function",
        "Replace it by a polynomial over the range that you need, or compute it on the host.",
    ),
    _Family("NextAfter", "TensorRT can't read the bits of a float", "Add a small constant instead."),
    _Family(
        "FractionalMaxPool FractionalAvgPool", "its windows are drawn at random", "Use ordinary pooling and a resize."
    ),
    _Family("ExtractGlimpse ExtractGlimpseV2", "it has no ONNX form", "Use tf.image.crop_and_resize."),
    _Family(
        "CudnnRNN CudnnRNNV2 CudnnRNNV3",
        "only one layer in one direction, with constant weights, can be unpacked",
        "Load the weights into Keras LSTM or GRU layers, and save the model again.",
    ),
]


def refusal(op: str) -> Unsupported:
    """Explain an op that nothing maps."""
    for family in _FAMILIES:
        if op in ops(family.names):
            return Unsupported(family.reason, family.remedy)
    return Unsupported("there is no ONNX mapping for this op", ON_THE_HOST)


def rank_blockers(model: Model) -> dict[str, Blocker]:
    """For each output of unknown rank, return the nearest node that makes such a tensor from others of known rank."""
    blockers = {}
    for name, value in model.outputs.items():
        if value.shape is None:
            while earlier := [each for each in value.node.inputs if each.shape is None]:
                value = earlier[0]
            why = Unsupported(
                f"the number of axes of its result is only known at run time, and output '{name}' needs a fixed one",
                "Name the axes of a tf.squeeze, give both branches of a cond one rank, or fix the sizes with --input.",
            )
            blockers[name] = Blocker(value.node.name, value.op, why)
    return blockers


def explain(blockers: Sequence[Blocker], most_names: int = 8) -> list[str]:
    """Return an entry for each op and reason: its nodes, why, and the remedy."""
    groups: dict[tuple[str, str, str], dict[str, None]] = {}
    for name, op, why in blockers:
        groups.setdefault((op, why.reason, why.remedy), {})[name] = None
    entries = []
    for (op, reason, remedy), names in groups.items():
        noun = "nodes" if len(names) > 1 else "node"
        entries.append(f"{noun} {listing(names, most_names)} ({op}): {reason}. {remedy}")
    return entries


def describe(blockers: Sequence[Blocker], next_step: str) -> str:
    """Return the cause of a `Blocked` error. Of many nodes it names the first. No entry repeats `next_step`."""
    count = len({blocker.name for blocker in blockers})
    most_names = count if count <= _MOST_LISTED else 1
    entries = [with_short_names(each.removesuffix(next_step).rstrip()) for each in explain(blockers, most_names)]
    if len(entries) == 1:
        return f"can't export {entries[0]}"
    if count <= _MOST_LISTED:
        return "\n  ".join([f"can't export {count} nodes:", *entries])
    all_ops = listing(dict.fromkeys(blocker.op for blocker in blockers))
    return (
        f"can't export {entries[0]}\nThat is the first of {count} nodes, of the ops {all_ops}. The report lists them."
    )
