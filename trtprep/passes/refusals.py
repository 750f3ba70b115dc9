"""Why a pass left a node as it was. The export reads this to explain what it can't map."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Generic, TypeVar

from trtprep.errors import Advice
from trtprep.graph.ir import Node
from trtprep.targets.table import Target

T = TypeVar("T")

ON_THE_HOST = "Compute it on the host."
FIX_THE_SIZE = "Give that dimension one size with --input NAME=SHAPE."
KEEP_A_MASK = "Keep the full length and a mask, as with tf.where(mask, x, 0)."


class Unsupported(Exception):
    """Why an op can't go into an engine, and what to do about it. If that is to add flags, `options` has them."""

    def __init__(self, reason: str, remedy: str = ON_THE_HOST, options: Advice | None = None) -> None:
        super().__init__(reason, remedy)
        self.reason, self.remedy, self.options = reason, remedy, options


class Reasons(Generic[T]):
    """A reason for each of some nodes. A copy of a node has its original's reason until it is given its own."""

    def __init__(self) -> None:
        self._by_node: dict[Node, T | None] = {}

    def __setitem__(self, node: Node, reason: T | None) -> None:
        """None withdraws the reason."""
        self._by_node[node] = reason

    def get(self, node: Node) -> T | None:
        while node not in self._by_node and node.copied_from:
            node = node.copied_from
        return self._by_node.get(node)


@dataclass(frozen=True)
class Refusals:
    """What the passes of one conversion have turned down, by the kind of change."""

    not_batched: Reasons[str] = field(default_factory=Reasons)  # loops that are no map
    not_unrolled: Reasons[str] = field(default_factory=Reasons)
    not_kept: Reasons[str] = field(default_factory=Reasons)  # loops that TensorRT can't run
    not_bounded: Reasons[Unsupported] = field(default_factory=Reasons)  # loops that grow, and got no fixed buffer
    not_flattened: Reasons[str] = field(default_factory=Reasons)  # conds that stay an If
    not_built: Reasons[Unsupported] = field(default_factory=Reasons)  # sound ONNX that the target can't build
    not_lowered: Reasons[Unsupported] = field(default_factory=Reasons)  # ops that must not reach the ONNX file
    # Ops whose results keep a length that depends on the data. Only some targets can build those.
    not_padded: Reasons[Unsupported] = field(default_factory=Reasons)


def lacking_operator(onnx_op: str, target: Target) -> Unsupported:
    if onnx_op in ("NonZero", "Unique", "Compress", "NonMaxSuppression"):
        return Unsupported(
            f"the length of its result depends on the data, and {target.title} has no {onnx_op}", KEEP_A_MASK
        )
    return Unsupported(f"it needs {onnx_op}, which {target.title} lacks")
