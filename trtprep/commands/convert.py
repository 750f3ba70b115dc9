"""`convert` and `Conversion`: take the steps in order, keep the report, and store the bundle.

The steps are imported where they are taken, since that loads TensorFlow.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any

from trtprep.bundle import files
from trtprep.bundle.folder import Bundle, os_errors_explained
from trtprep.bundle.manifest import Manifest
from trtprep.commands.environment import load_conversion_stack, on_this_machine
from trtprep.commands.steps.build import build, check_engine, check_for_target, check_precision
from trtprep.commands.steps.run import Run, empty_report
from trtprep.engine.builder import Job
from trtprep.engine.machine import require_library
from trtprep.errors import InputError, OpenSizesError, TrtprepError, first_line
from trtprep.graph.ir import Node, Value
from trtprep.graph.model import Model
from trtprep.handoff import deepstream, triton
from trtprep.handoff.build_script import add_script
from trtprep.interrupts import raise_if_interrupted
from trtprep.options.arguments import command_for, shell_text
from trtprep.options.readers import PathLike
from trtprep.options.shapes import parse_inputs
from trtprep.options.table import Keywords, parse_options
from trtprep.report.model import Check, Report, Stage
from trtprep.report.progress import Progress, no_progress
from trtprep.sources.locate import Location, locate

if TYPE_CHECKING:
    from trtprep.commands.steps.results import CheckedExport, CheckedGraph
    from trtprep.freeze.frozen import Frozen

Tensors = str | Iterable[str | Node | Value]


def convert(model: object, out_dir: PathLike, **options: Any) -> Report:
    """Convert a path, a Keras model or a concrete function into a bundle in `out_dir`.

    The options are the command's flags, as in `input=["image=1x224x224x3"], until="export", validate=False`.
    Raises `InputError` for a bad argument or file, and `ConversionError` if a stage or a check fails.
    """
    with Conversion(model, out_dir, **options) as conversion:
        stages = {
            "freeze": conversion.freeze,
            "rewrite": conversion.rewrite,
            "export": conversion.export,
            "build": conversion.build,
        }
        stages[conversion.options.until]()
        return conversion.save()


class Conversion:
    """One conversion, a stage at a time. Each stage runs those before it, and nothing is stored until `save`.

    with trtprep.Conversion("model.pb", "out") as conversion:
        model = conversion.rewrite()
        ...  # edit model.graph; whatever comes next checks it against the source again
        conversion.build()
        report = conversion.save()
    """

    def __init__(self, model: object, out_dir: PathLike, *, progress: Progress | None = None, **options: Any) -> None:
        asked = parse_options(**options)
        if isinstance(model, str | os.PathLike):
            self._given: object = locate(Path(model))
            self.report = empty_report(os.fspath(model))
        else:
            self._given = model
            self.report = empty_report(type(model).__name__)
        self.options, self._library = on_this_machine(asked)
        check_for_target(asked.settings, self.options.target, self._library)
        check_precision(asked.settings, asked.precision)
        self._keywords: Keywords = options
        self._out_dir = os.fspath(out_dir)
        self._describe_command()
        read = [self._given.file] if isinstance(self._given, Location) else []
        read += [path for path in (asked.data, asked.eval_data) if path]
        self._bundle = Bundle(Path(out_dir).expanduser().absolute(), read)
        self._progress = progress or no_progress
        self._is_open = False
        # The results so far.
        self._imported: Frozen | None = None
        self._graph: CheckedGraph | None = None
        self._export: CheckedExport | None = None
        self._manifest: Manifest | None = None

    def __enter__(self) -> Conversion:
        options = self.options
        will_write = [files.MANIFEST, files.REPORT]
        will_write += [files.ONNX, files.SCRIPT, files.INPUTS] if options.reaches("export") else [files.GRAPH]
        if options.write_saved_model:
            will_write.append(files.SAVED_MODEL)
        if options.validate:
            will_write.append(files.GOLDEN)
        if options.deepstream:
            will_write.append(files.DEEPSTREAM)
        if options.triton:
            triton.model_folder(options.triton, self._bundle.folder)
        try:
            self._bundle.open(will_write)
        except BaseException:
            self._bundle.close()
            raise
        self._is_open = True
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._is_open = False
        self._bundle.close()

    def freeze(self) -> Model:
        """Read the source into one graph, and return it."""
        return self._frozen().model

    def rewrite(self) -> Model:
        """Batch its loops, remove training and debug ops and fold it, and return it."""
        graph = self._frozen()
        from trtprep.commands.steps.rewrite import check_rewritten, rewrite

        if graph.stage == "freeze":
            with self._running("rewrite") as run:
                self._graph = check_rewritten(rewrite(graph, run), run)
        return graph.model

    def export(self) -> None:
        """Make model.onnx."""
        self.rewrite()
        from trtprep.commands.steps.export import check_exported, export
        from trtprep.commands.steps.store import store_export

        if self._export is None:
            graph = self._with_edits_checked()
            with self._running("export") as run:
                self._export = check_exported(export(graph, run), graph, run)
                self._manifest = store_export(self._export, graph, run)

    def build(self) -> None:
        """Make model.engine, and run it if there is a GPU. For a target that is another machine, only export."""
        require_library(self._library)  # first, so that no time goes into an export for the wrong target
        self.export()
        stage, title = self.report.stage("build"), self.options.target.title
        if self._library is None:
            stage.summary = f"left to {title}"
            stage.notice(
                f"This machine is not {title}. Copy the bundle there, and run "
                f"`sh {files.SCRIPT}` in it, or `trtprep build` where trtprep is installed."
            )
        elif stage.status == "skipped":
            with self._running("build"):
                self._build(self._library, stage)

    def find(self, name: str = "*", op: str = "*") -> list[Node]:
        """Return the nodes whose name and op match these shell patterns, in running order, those in loops too."""
        nodes = self.freeze().graph.walk()
        return [node for node in nodes if fnmatchcase(node.name, name) and fnmatchcase(node.op, op)]

    def cut(self, inputs: Tensors = (), outputs: Tensors = ()) -> Model:
        """Freeze again, starting and ending at these tensors as `input` and `output` do, and return the model.

        A shape that was given for an earlier input still decides the new inputs' shapes.
        """
        graph = self._editable("cut")
        if graph.stage != "freeze" or graph.is_edited():
            raise InputError("cut: the model is frozen again, which would undo its edits and rewrites.", "Cut first.")
        earlier = self.options.typed_inputs
        added = dict(entry for text in self._names(inputs) for entry in parse_inputs(text))
        shapes = earlier | {name: earlier.get(name) if shape is None else shape for name, shape in added.items()}
        self._change_options(input=shapes, output=self._names(outputs) or self.options.outputs)
        self._graph, self.report.stages[0] = None, Stage("freeze")
        graph = self._frozen(optional_inputs=earlier.keys() - added.keys())
        dropped = graph.frozen.selection.dropped
        self._change_options(input={name: shape for name, shape in shapes.items() if name not in dropped})
        return graph.model

    def replace(
        self,
        part: str | Node | Iterable[Node],
        op: str | None = None,
        *,
        plugin: str | None = None,
        inputs: Sequence[object] | None = None,
        **attrs: object,
    ) -> None:
        """Put one TensorFlow op, or one TensorRT plugin, in place of a name scope or of some nodes.

        It reads `inputs`, by default the tensors that the part reads, without constants. `attrs` are its attributes.
        """
        if (op is None) == (plugin is None):
            raise InputError("replace: give either an op or a plugin.", 'As in replace("scope", "Softmax").')
        graph = self._editable("replace")
        from trtprep.passes.replace_part import nodes_of, replace_part

        if plugin is not None and self.options.precision != "fp32":
            raise InputError(
                f"--precision {self.options.precision} is measured in ONNX Runtime, which can't run a plugin.",
                "Use --precision fp32.",
            )
        nodes = nodes_of(graph.model, part)
        replace_part(graph.model, nodes, op or plugin or "", inputs, attrs, is_plugin=plugin is not None)
        summary = f"replaced by {op}" if plugin is None else f"replaced by the plugin {plugin}"
        self.report.stage(graph.stage).record("replace", summary, [node.name for node in nodes])
        self.report.command = None

    def save(self) -> Report:
        """Store what the stages so far have made, in place of any earlier bundle."""
        graph = self._frozen() if self._export else self._with_edits_checked()
        from trtprep.commands.steps.edits import check_to_be_stored
        from trtprep.commands.steps.store import store_graph

        if not self._export:
            with self._running(graph.stage) as run:
                check_to_be_stored(graph, run)
        report, bundle = self.report, self._bundle
        if self._export and graph.is_edited():
            report.stage("export").notice("The script edited the graph after the export. The bundle lacks that edit.")
        with self._failures_reported():
            self._progress("writing the bundle")
            manifest = self._manifest or store_graph(graph, self._run())
            bundle.write_manifest(manifest)
            if self._export:
                add_script(bundle, manifest, report.stage("export"))
            if self._export and self.options.deepstream:
                deepstream.add_configuration(bundle, manifest, report.stage("export"))
            if self.options.triton:
                last = report.stage("build" if manifest.built else "export")
                triton.write_model(self.options.triton, bundle.folder, bundle.path(files.ENGINE), manifest, last)
            bundle.write_report(report, bundle.new_files())
            bundle.commit()
        self._is_open = False
        return report

    def _frozen(self, optional_inputs: Collection[str] = ()) -> CheckedGraph:
        """Return the latest graph, freezing the source if there is none yet."""
        if not self._is_open:
            raise RuntimeError("a Conversion is used once, inside a `with` block, and not after it has failed")
        if self._graph is None:
            with self._running("freeze") as run:
                load_conversion_stack(run.progress)
                from trtprep.commands.steps import freeze

                source = freeze.read_source(self._given, run)
                frozen = freeze.import_graph(source, freeze.choose_tensors(source, run, optional_inputs), run)
                self._imported = frozen
                freeze.fit_for_engine(frozen, run)
                self._graph = freeze.check_frozen(frozen, freeze.run_source(frozen, run), run)
        return self._graph

    def _with_edits_checked(self) -> CheckedGraph:
        """Return the latest graph, after checking it again if a script has changed it."""
        graph = self._frozen()
        from trtprep.commands.steps.edits import check_edited

        if graph.is_edited():
            with self._running(graph.stage) as run:
                self._graph = graph = check_edited(graph, run)
        return graph

    def _editable(self, verb: str) -> CheckedGraph:
        if self._export:
            raise InputError(f"{verb}: the model is already exported.", "Edit it before `export`, or use `onnx_edits`.")
        return self._frozen()

    def _build(self, library: str, stage: Stage) -> None:
        from trtprep.commands.steps.export import blocked_error

        assert self._export and self._manifest
        manifest, bundle = self._manifest, self._bundle
        if unbuildable := self._export.exported.onnx.unbuildable:
            raise blocked_error(unbuildable, self._run())
        bundle.write_manifest(manifest)
        onnx, engine = bundle.path(files.ONNX), bundle.path(files.ENGINE)
        job = Job(library, onnx, engine, manifest, manifest.settings, manifest.profiles, self.options.timing_cache)
        build(job, stage, self._progress)
        bundle.write_manifest(manifest)
        check_engine(bundle.scratch, manifest, stage, self._progress)

    def _names(self, tensors: Tensors) -> list[str]:
        """Return the names by which `input` and `output` find these tensors."""
        from trtprep.freeze.host_ops import typed_name

        names = []
        for tensor in [tensors] if isinstance(tensors, str) else tensors:
            if isinstance(tensor, str):
                names.append(tensor)
                continue
            value = tensor.output if isinstance(tensor, Node) else tensor
            if value.source is None:
                cause = f"cut: '{value.name}' is inside a loop, or is not in the source."
                raise InputError(cause, "Choose a neighbour.")
            names.append(typed_name(value, self._frozen().frozen.selection.nodes))
        return names

    def _change_options(self, **keywords: object) -> None:
        changed = {**self._keywords, **keywords}
        self.options, _ = on_this_machine(parse_options(**changed))
        self._keywords = changed
        self._describe_command()

    def _describe_command(self) -> None:
        has_functions = self.options.rewrites or self.options.onnx_edits or self.options.metric
        if isinstance(self._given, Location) and not has_functions:
            self.report.command = shell_text(command_for("convert", self.report.model, self._keywords, self._out_dir))

    def _add_advice(self, error: TrtprepError) -> None:
        """Add to the error's remedy the flags that get round it, if a try finds any."""
        if not (error.nodes or error.options or isinstance(error, OpenSizesError)):
            return
        from trtprep.commands.advice.attempt import Attempt
        from trtprep.commands.advice.search import search
        from trtprep.commands.advice.wording import add_advice

        refused = Attempt(self._keywords, self.options, self.report, frozen=self._imported, error=error)
        path = self.report.model if isinstance(self._given, Location) else None
        add_advice(error, search(self._given, refused, self._progress), path, self._out_dir)

    def _run(self) -> Run:
        return Run(self.options, self.report, self._bundle.scratch, self._progress)

    @contextlib.contextmanager
    def _running(self, name: str) -> Iterator[Run]:
        """Time the work of a stage, and give the stage its status. It stays failed unless the work ends."""
        stage, start = self.report.stage(name), time.monotonic()
        is_first_time = stage.status == "skipped"
        stage.status = "failed"
        with self._failures_reported():
            try:
                yield self._run()
            finally:
                stage.seconds = round(stage.seconds + time.monotonic() - start, 3)
        if is_first_time and not self.options.validate and name != "build":
            stage.checks.append(Check("answers", "output", "unverified", "not checked (--no-validate)"))
        stage.settle(stage.seconds)

    @contextlib.contextmanager
    def _failures_reported(self) -> Iterator[None]:
        """On an error, end the conversion, and keep its report unless only an argument was wrong."""
        try:
            with os_errors_explained(self._bundle.folder):
                yield
        except Exception as error:
            self._is_open = False
            raise_if_interrupted()
            if isinstance(error, TrtprepError):
                self._add_advice(error)
                self.report.error = {"cause": error.cause, "remedy": error.remedy}
                error.report = self.report
            else:
                self.report.error = {"cause": f"{type(error).__name__}: {first_line(error)}", "remedy": ""}
            self.report.files = []
            if not isinstance(error, InputError):
                self._bundle.keep_failure(self.report)
                self.report.files = self._bundle.failure_files
            raise
