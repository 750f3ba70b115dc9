"""The work of the first three stages, each followed by its check. Importing this loads TensorFlow."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Collection
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from trtprep import bundle as files
from trtprep.bundle import Bundle
from trtprep.errors import ConversionError, OpError
from trtprep.export.blockers import other_blockers
from trtprep.export.lowering.trained_ranges import PER_TENSOR, keep_trained_ranges
from trtprep.export.mapping import Blocked
from trtprep.export.stage import Export
from trtprep.freeze.host_ops import refuse_host_ops, suggest_cut
from trtprep.freeze.input_shapes import require_sizes
from trtprep.freeze.load import load_source
from trtprep.freeze.profile import leads_with_batch, settle_profile
from trtprep.freeze.selection import USES_DEFAULT, select
from trtprep.freeze.stage import bind_input, freeze
from trtprep.graph.ir import Value
from trtprep.graph.model import Model
from trtprep.graph.order import tidy
from trtprep.options import Options
from trtprep.report.model import Check, Report, Stage, Tensor
from trtprep.rewrite import switches
from trtprep.rewrite.driver import Editor
from trtprep.rewrite.stage import check_skips, rewrite_steps
from trtprep.specs import Range
from trtprep.tfbridge.graph_def import write_graph_def
from trtprep.tfbridge.shapes import infer_graph
from trtprep.validate.compare import Tolerance
from trtprep.validate.probes import hidden_tensors
from trtprep.validate.runners import all_feeds
from trtprep.validate.samples import candidate_samples
from trtprep.validate.validator import Validator

if TYPE_CHECKING:
    from trtprep.precision.stage import Reduced


class Stages:
    model: Model

    def __init__(self, options: Options, report: Report, bundle: Bundle, progress: Callable[[str], None]) -> None:
        check_skips(options.skip)
        self.options, self.report, self.bundle, self.progress = options, report, bundle, progress
        self.validator: Validator | None = None
        self.is_half = self.is_batched = False
        self.reduced: Reduced | None = None

    def freeze(self, given: Any, stage: Stage) -> None:
        self.progress("reading the model")
        source = load_source(given, self.options)
        self.report.source_format = source.format
        stage.notices += source.notices
        self.selection = select(source, self.options, stage)
        self.progress("freezing")
        try:
            self.model = freeze(source, self.selection, self.options, stage)
            self._bind_scalars(stage)
            refuse_host_ops(self.model, self.selection.nodes, for_engine=self.options.reaches("export"))
        except OpError as error:
            others = other_blockers(self.selection, self.options.target, error.cause)
            also = ["These block it too:", *others] if others and self.options.reaches("export") else []
            raise ConversionError("\n".join([error.cause, "\n  ".join(also)]).strip(), error.remedy) from None
        if self.options.reaches("export"):
            require_sizes(self.model)
        settle_profile(self.model, stage)
        self._describe(stage)
        self.is_half = self.model.is_half()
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
        refuse_host_ops(self.model, self.selection.nodes, for_engine=True)
        require_sizes(self.model)
        hidden = list(dict.fromkeys(hidden_tensors(self.model).values())) if self.validator else []
        try:
            export = Export(self.model, hidden, self.options, stage)
        except Blocked as error:
            raise ConversionError(error.cause, self.cut_around(error.nodes) or "") from None
        with_hidden = (self.bundle.path("with-hidden.onnx"), export.inner_names) if hidden else None
        if with_hidden:
            export.write_with_inner(with_hidden[0])
        counts = export.write(self.bundle.path(files.ONNX))
        self._describe(stage)
        for tensor in (*self.report.inputs, *self.report.outputs):
            tensor.dtype = export.dtypes[tensor.name]
        stage.nodes = counts["nodes"]
        stage.summary = f"opset {export.graph.opset}, {counts['nodes']} nodes"
        stage.checks.append(
            Check("ONNX checker", "structure", "passed", f"full check; {counts['transposes']} transposes")
        )
        if self.validator:
            self.progress("checking the ONNX model")
            self.validator.check_onnx(self.model, self.bundle.path(files.ONNX), with_hidden, stage)
        if self.options.precision != "fp32":
            self._reduce_precision(export, stage)
        self.is_batched = leads_with_batch(self.model)

    def _reduce_precision(self, export: Export, stage: Stage) -> None:
        from trtprep.precision.stage import Trial, reduce_precision  # it loads ONNX Runtime and its quantiser

        path, options, model = self.bundle.path(files.ONNX), self.options, self.model
        if options.precision == "int8" and any(node.op in PER_TENSOR for node in model.graph.walk()):
            again = Stage("export")
            Export(model, [], options, again, for_int8=True).write(path)
            stage.changes += [change for change in again.changes if change.rewrite == keep_trained_ranges.name]
        samples, wants = self.validator.trial(model) if self.validator else (next(candidate_samples(model))[1], None)
        if not options.data:
            stage.notice(
                "Ranges were measured on generated samples. Real inputs may go further: give some with --data."
            )
        golden, tolerance = 0 if options.data else len(samples) - 1, Tolerance(options.rtol, options.atol)
        trial = Trial(all_feeds(model, samples), wants, golden, tolerance, self.progress)
        self.reduced = reduce_precision(path, options.precision, trial, export.source_ops, stage)
        if self.reduced and self.reduced.fp32_nodes and not options.target.pins_layers:
            detail = (
                f"the trtexec of {options.target.title} can't keep a node in FP32, so run `trtprep verify --outputs`"
            )
            stage.checks.append(Check("nodes kept in FP32", "output", "unverified", detail))
        if options.precision == "int8" and options.settings.dla is not None:
            stage.notice("Before TensorRT 11, Q/DQ layers fall back to the GPU. For the DLA, use --precision fp16.")

    def cut_around(self, names: Collection[str]) -> str | None:
        """Return the advice to cut off the nodes of these names, if the model has any."""
        nodes = [node for node in self.model.graph.walk() if node.name in names and node.op != "Const"]
        nodes += [value.node for name, value in self.model.inputs.items() if name in names]
        return suggest_cut(self.model, nodes, self.selection.nodes) if nodes else None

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

    def _bind_scalars(self, stage: Stage) -> None:
        """Bind training switches to inference, and other optional scalars to their defaults."""
        model, selection = self.model, self.selection
        unnamed = [name for name in model.inputs if name not in selection.typed_shapes]
        found = switches.find_training_switches(model, unnamed, self.options)
        for name in unnamed:
            switch, value = found.get(name), selection.defaults.get(name)
            if switch and (value is None or value != switch.inference):
                setting = f"{name}={str(switch.inference.item()).lower()}"
                if not switch.also_controls:
                    summary = f"a training switch is bound to inference, as by --set {shlex.quote(setting)}"
                    stage.record(switches.NAME, summary, [name], changes_meaning=True)
                    bind_input(model, selection, name, switch.inference)
                    continue
                stage.notice(
                    f"Input '{name}' switches training, but also decides node '{switch.also_controls.name}', "
                    f"so it is left as it is. For inference, add --set {shlex.quote(setting)}"
                )
            if value is not None:
                stage.record("bind_inputs", USES_DEFAULT, [name])
                bind_input(model, selection, name, value)

    def _describe(self, stage: Stage) -> None:
        stage.nodes = self.model.count_nodes()
        self.report.outputs = [_tensor(name, value) for name, value in self.model.outputs.items()]
        self.report.inputs = [_tensor(name, value) for name, value in self.model.inputs.items()]
        for tensor in self.report.inputs:
            ranges = self.model.ranges.get(tensor.name, ())
            tensor.stored, tensor.next = tensor.name in self.model.constants, self.model.states.get(tensor.name)
            if -1 in (tensor.shape or ()) and all(ranges):
                tensor.profile = {corner: [getattr(size, corner) for size in ranges] for corner in Range._fields}


def _tensor(name: str, value: Value) -> Tensor:
    return Tensor(name, value.dtype, None if value.shape is None else [-1 if n is None else n for n in value.shape])
