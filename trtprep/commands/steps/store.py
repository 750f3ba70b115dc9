"""Write the files that go with a checked result, and describe them all in a manifest."""

from __future__ import annotations

from importlib.metadata import version

import numpy as np
import tensorflow as tf

from trtprep.bundle import files
from trtprep.bundle.arrays import without_bfloat16
from trtprep.bundle.manifest import Manifest
from trtprep.commands.steps.results import CheckedExport, CheckedGraph
from trtprep.commands.steps.run import Run
from trtprep.export.blockers import explain
from trtprep.tfbridge.graph_def import write_graph_def
from trtprep.version import __version__


def store_graph(graph: CheckedGraph, run: Run) -> Manifest:
    """Write model.pb and the arrays."""
    if graph.is_edited():
        raise RuntimeError("the graph has changed since it was checked")
    write_graph_def(graph.model, run.folder / files.GRAPH)
    _write_arrays(graph, run)
    return _manifest(graph, run)


def store_export(export: CheckedExport, graph: CheckedGraph, run: Run) -> Manifest:
    """Write the arrays that go with model.onnx."""
    _write_arrays(graph, run)
    manifest, exported = _manifest(graph, run), export.exported
    manifest.precision = exported.precision
    manifest.allows_fp16 = exported.allows_fp16
    manifest.fp32_nodes = exported.fp32_nodes
    manifest.golden_errors = exported.golden_errors
    manifest.golden_shares = exported.golden_shares
    manifest.unbuildable = explain(exported.onnx.unbuildable)
    manifest.is_batched = export.is_batched
    manifest.needs_its_batch_range = export.needs_its_batch_range
    manifest.detections = export.detections
    if spread := graph.validator and graph.validator.spread:
        manifest.is_quantised = True
        manifest.allowances = spread.allowances()
        manifest.golden_errors = exported.golden_errors | spread.lost_detections()
    return manifest


def _write_arrays(graph: CheckedGraph, run: Run) -> None:
    contents = {
        files.CONSTANTS: {name: weights.load() for name, weights in graph.model.constants.items()},
        files.GOLDEN: graph.validator.golden(graph.model) if graph.validator else {},
    }
    for name, arrays in contents.items():
        has_strings = any(array.dtype == object for array in arrays.values())  # those would need pickle
        if arrays and not has_strings:
            stored = {key: without_bfloat16(array) for key, array in arrays.items()}
            np.savez(run.folder / name, **stored)  # type: ignore[arg-type]


def _manifest(graph: CheckedGraph, run: Run) -> Manifest:
    options = run.options
    versions = {
        "trtprep": __version__,
        "tensorflow": tf.__version__,
        "tf2onnx": version("tf2onnx"),
        "onnx": version("onnx"),
    }
    return Manifest(
        options.target.name,
        "fp32",
        run.report.inputs,
        run.report.outputs,
        versions,
        rtol=options.rtol,
        atol=options.atol,
        is_half=graph.is_half,
        settings=options.settings,
    )
