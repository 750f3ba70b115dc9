"""Keep a model's own ops from writing files, or running Python, while TensorFlow runs it for us."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from trtprep.errors import ConversionError
from trtprep.graph.kinds import ops

# These have no results, so the answers are the same without them.
_DROPPED = ops(
    """WriteFile Save SaveV2 SaveSlices MergeV2Checkpoints CreateSummaryFileWriter CreateSummaryDbWriter WriteSummary
    WriteScalarSummary WriteHistogramSummary WriteImageSummary WriteAudioSummary WriteRawProtoSummary WriteGraphSummary
    ImportEvent FlushSummaryWriter CloseSummaryWriter DatasetToTFRecord ExperimentalDatasetToTFRecord SaveDataset
    FileSystemSetConfiguration"""
)
_REFUSED = ops(
    """CacheDataset CacheDatasetV2 SnapshotDataset SnapshotDatasetV2 SaveDatasetV2 DistributedSave
    PyFunc PyFuncStateless EagerPyFunc"""
)


def writes(op: str, attrs: Any) -> bool:
    """`attrs` are protobufs."""
    if op == "PrintV2":
        return "output_stream" in attrs and attrs["output_stream"].s.startswith(b"file:")
    return op in _DROPPED or op in _REFUSED or ("debug_urls" in attrs and bool(attrs["debug_urls"].list.s))


def any_writes(node_defs: Iterable[Any]) -> bool:
    return any(writes(node.op, node.attr) for node in node_defs)


def refuse_writer(op: str, name: str) -> None:
    if op in _REFUSED or op in _DROPPED:
        raise ConversionError(
            f"node '{name}' ({op}) can write files or run Python, and trtprep does not run such ops.",
            "Cut it off with --input or --output, or add --no-validate.",
        )


def disarm(graph_def: Any) -> None:
    for nodes, is_function in (
        (graph_def.node, False),
        *((each.node_def, True) for each in graph_def.library.function),
    ):
        own = {node.name for node in nodes}
        for node in (node for node in nodes if writes(node.op, node.attr)):
            if "debug_urls" in node.attr:
                del node.attr["debug_urls"].list.s[:]
                continue
            if node.op in _REFUSED:
                refuse_writer(node.op, node.name)
            waits = dict.fromkeys(text.lstrip("^").partition(":")[0] for text in node.input)
            node.op, node.input[:] = "NoOp", [f"^{name}" for name in waits if name in own or not is_function]
            node.ClearField("attr")
