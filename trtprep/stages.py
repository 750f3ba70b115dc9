"""The work of the first three stages, each followed by its check. Importing this loads TensorFlow."""

from __future__ import annotations

from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import numpy as np
import tensorflow as tf

from trtprep import bundle as files
from trtprep.bundle import Bundle
from trtprep.export.stage import Export
from trtprep.freeze.edge_types import refuse_strings
from trtprep.freeze.input_shapes import require_sizes
from trtprep.freeze.load import load_source
from trtprep.freeze.selection import select
from trtprep.freeze.stage import freeze
from trtprep.graph.ir import Value
from trtprep.graph.model import Model
from trtprep.graph.order import tidy
from trtprep.options import DEFAULT_BATCH, Options
from trtprep.report.model import Check, Report, Stage, Tensor
from trtprep.rewrite.driver import Editor
from trtprep.rewrite.stage import check_skips, rewrite_steps
from trtprep.specs import Range
from trtprep.tfbridge.graph_def import write_graph_def
from trtprep.tfbridge.shapes import infer_graph
from trtprep.validate.probes import hidden_tensors
from trtprep.validate.validator import Validator


class Stages:
    model: Model

    def __init__(self, options: Options, report: Report, bundle: Bundle, progress: Callable[[str], None]) -> None:
        check_skips(options.skip)
        self.options, self.report, self.bundle, self.progress = options, report, bundle, progress
        self.validator: Validator | None = None

    def freeze(self, given: Any, stage: Stage) -> None:
        self.progress("reading the model")
        source = load_source(given, self.options)
        self.report.source_format = source.format
        stage.notices += source.notices
        self.selection = select(source, self.options, stage)
        self.progress("freezing")
        self.model = freeze(source, self.selection, self.options, stage)
        self._describe(stage)
        if self.options.reaches("export"):
            self._require_engine_inputs()
        if defaulted := [name for name, ranges in self.model.ranges.items() if ranges and ranges[0] is DEFAULT_BATCH]:
            stage.record("default_batch", f"batch range {DEFAULT_BATCH} assumed; --batch sets it", defaulted)
        stage.summary = f"{source.format}, {stage.nodes} nodes"
        if self.options.validate:
            self.progress("running the source model")
            self.validator = Validator(source, self.selection, self.model, self.options)
            self.progress("checking the frozen graph")
            self.validator.check_frozen(self.model, stage)

    def rewrite(self, stage: Stage) -> None:
        self.progress("rewriting")
        self._take_in_edits()
        before = self.model.copy()
        editor = Editor(self.model, self.options, stage)
        for step in rewrite_steps(editor):
            self.progress(f"rewriting: {step.name}")
        self._describe(stage)
        loops = sum(len(change.nodes) for change in stage.changes if change.rewrite == "batch_map_loops")
        stage.summary = f"{stage.nodes} nodes" + (f", {loops} loop{'s' * (loops > 1)} batched" if loops else "")
        if self.validator:
            self.progress("checking the rewritten graph")
            self.validator.check_rewritten(before, self.model, editor.edits, stage)

    def export(self, stage: Stage) -> None:
        self.progress("exporting to ONNX")
        self._take_in_edits()
        self._require_engine_inputs()
        hidden = list(dict.fromkeys(hidden_tensors(self.model).values())) if self.validator else []
        export = Export(self.model, hidden, self.options, stage)
        with_hidden = (self.bundle.path("with-hidden.onnx"), export.inner_names) if hidden else None
        if with_hidden:
            export.write_with_inner(with_hidden[0])
        counts = export.write(self.bundle.path(files.ONNX))
        self._describe(stage)
        stage.nodes = counts["nodes"]
        stage.summary = f"opset {self.options.target.opset}, {counts['nodes']} nodes"
        stage.checks.append(
            Check("ONNX checker", "structure", "passed", f"full check; {counts['transposes']} transposes")
        )
        if self.validator:
            self.progress("checking the ONNX model")
            self.validator.check_onnx(self.model, self.bundle.path(files.ONNX), with_hidden, stage)

    def write_other_files(self) -> dict[str, str]:
        """Write the frozen graph if nothing was exported, and the arrays. Return the versions that were used."""
        if not self.bundle.path(files.ONNX).exists():
            self._take_in_edits()
            write_graph_def(self.model, self.bundle.path(files.GRAPH))
        arrays: dict[str, Any] = {
            files.CONSTANTS: {name: weights.load() for name, weights in self.model.constants.items()},
            files.GOLDEN: self.validator.golden(self.model) if self.validator else {},
        }
        for name, content in arrays.items():
            if content and not any(array.dtype == object for array in content.values()):
                np.savez(self.bundle.path(name), **content)
        return {"tensorflow": tf.__version__, "tf2onnx": version("tf2onnx"), "onnx": version("onnx")}

    def _take_in_edits(self) -> None:
        """A script may have changed the graph between two stages."""
        tidy(self.model.graph)
        infer_graph(self.model.graph)

    def _require_engine_inputs(self) -> None:
        refuse_strings(self.model, self.selection.nodes)
        require_sizes(self.model)

    def _describe(self, stage: Stage) -> None:
        stage.nodes = self.model.count_nodes()
        self.report.outputs = [_tensor(name, value) for name, value in self.model.outputs.items()]
        self.report.inputs = [_tensor(name, value) for name, value in self.model.inputs.items()]
        for tensor in self.report.inputs:
            ranges = self.model.ranges.get(tensor.name, ())
            tensor.stored = tensor.name in self.model.constants
            if -1 in (tensor.shape or ()) and all(ranges):
                tensor.profile = {corner: [getattr(size, corner) for size in ranges] for corner in Range._fields}


def _tensor(name: str, value: Value) -> Tensor:
    return Tensor(name, value.dtype, None if value.shape is None else [-1 if n is None else n for n in value.shape])
