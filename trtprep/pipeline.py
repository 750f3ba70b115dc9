"""Run the stages in order, keep the report, and store the bundle. TensorFlow is loaded at the first stage."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any

from trtprep import bundle as files
from trtprep.bundle import Bundle
from trtprep.engine.build import build_engine
from trtprep.engine.failures import NodeError
from trtprep.errors import ConversionError, InputError, TrtprepError, first_line
from trtprep.freeze.locate import locate
from trtprep.options import STAGES, parse_options
from trtprep.report.model import Check, Report, Stage
from trtprep.version import __version__

if TYPE_CHECKING:
    from trtprep.graph.model import Model
    from trtprep.stages import Stages

PathLike = str | os.PathLike[str]


def convert(model: Any, out_dir: PathLike, **options: Any) -> Report:
    """Convert a path, a Keras model or a concrete function into a bundle in `out_dir`.

    The options are the command's flags, as in `input=["image=1x224x224x3"], until="export", validate=False`.
    Raises `InputError` for a bad argument or file, and `ConversionError` if a stage or a check fails.
    """
    with Conversion(model, out_dir, **options) as conversion:
        conversion._run_until(conversion.options.until)
        return conversion.save()


class Conversion:
    """One conversion, a stage at a time. Each stage runs those before it, and nothing is stored until `save`.

    with trtprep.Conversion("model.pb", "out") as conversion:
        model = conversion.rewrite()
        ...  # edit model.graph; the next stage is still checked against the source
        conversion.build()
        report = conversion.save()
    """

    def __init__(
        self, model: Any, out_dir: PathLike, *, progress: Callable[[str], None] | None = None, **options: Any
    ) -> None:
        self.options = parse_options(**options)
        is_path = isinstance(model, str | os.PathLike)
        self._given = locate(Path(model)) if is_path else model
        self.report = Report(os.fspath(model) if is_path else type(model).__name__, [Stage(name) for name in STAGES])
        read = [path for path in (self._given.file if is_path else None, self.options.data) if path]
        self._bundle = Bundle(Path(out_dir).expanduser().absolute(), read)
        self._progress = progress or (lambda text: None)
        self._stages: Stages | None = None
        self._versions = {"trtprep": __version__}
        self._is_open = False

    def __enter__(self) -> Conversion:
        made = [files.ONNX] if self.options.reaches("export") else [files.GRAPH]
        try:
            self._bundle.open([files.MANIFEST, files.REPORT, *made, *[files.GOLDEN] * self.options.validate])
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
        return self._run_until("freeze").model

    def rewrite(self) -> Model:
        """Batch its loops, remove training and debug ops and fold it, and return it."""
        return self._run_until("rewrite").model

    def export(self) -> None:
        """Make model.onnx."""
        self._run_until("export")

    def build(self) -> None:
        """Make model.engine."""
        self._run_until("build")

    def save(self) -> Report:
        """Store what the stages so far have made, in place of any earlier bundle."""
        stages = self._run_until("freeze")
        with self._failures_reported():
            self._progress("writing the bundle")
            self._versions |= stages.write_other_files()
            report, options = self.report, self.options
            description = {
                "trtprep": __version__,
                "target": options.target.name,
                "precision": options.precision,
                "inputs": list(map(dataclasses.asdict, report.inputs)),
                "outputs": list(map(dataclasses.asdict, report.outputs)),
                "versions": self._versions,
            }
            self._bundle.write_manifest(description)
            report.files = [*self._bundle.new_files(), files.REPORT]
            self._bundle.path(files.REPORT).write_text(report.to_json())
            self._bundle.commit()
        self._is_open = False
        return report

    def _run_until(self, last: str) -> Stages:
        if not self._is_open:
            raise RuntimeError("a Conversion is used once, inside a `with` block, and not after it has failed")
        for stage in self.report.stages[: STAGES.index(last) + 1]:
            if stage.status == "skipped":
                self._run(stage)
        assert self._stages
        return self._stages

    def _run(self, stage: Stage) -> None:
        start = time.monotonic()
        stage.status = "failed"
        with self._failures_reported():
            try:
                self._stages = stages = self._stages or self._load_stages()
                if stage.name == "freeze":
                    stages.freeze(self._given, stage)
                elif stage.name == "build":
                    self._build(stage)
                else:
                    getattr(stages, stage.name)(stage)
            finally:
                stage.seconds = round(time.monotonic() - start, 3)
        if not self.options.validate and stage.name != "build":
            stage.checks.append(Check("answers", "output", "unverified", "not checked (--no-validate)"))
        is_open = any(check.status == "unverified" and check.kind != "inner" for check in stage.checks)
        stage.status = "unverified" if is_open else "passed"

    def _load_stages(self) -> Stages:
        self._progress("loading TensorFlow")
        is_ours = "tensorflow" not in sys.modules
        try:
            import tensorflow as tf

            from trtprep.stages import Stages
        except ModuleNotFoundError as error:
            raise ConversionError(
                f"converting needs the package '{error.name}', which is not installed.",
                "Install trtprep again with its [convert] extra, or convert on a workstation.",
            ) from None
        if is_ours:  # it would take the GPU memory that TensorRT needs
            tf.config.set_visible_devices([], "GPU")
        return Stages(self.options, self.report, self._bundle, self._progress)

    def _build(self, stage: Stage) -> None:
        self._progress("building the engine")
        engine, tensors = self._bundle.path(files.ENGINE), [*self.report.inputs, *self.report.outputs]
        try:
            self._versions["tensorrt"] = found = build_engine(self._bundle.path(files.ONNX), engine, tensors, stage)
        except NodeError as error:
            assert self._stages
            raise ConversionError(error.cause, self._stages.cut_around(error.nodes) or error.remedy) from None
        stage.summary = f"{self.options.target.title} {found}, {engine.stat().st_size / 1e6:.1f} MB"
        stage.checks.append(Check("engine", "output", "unverified", "built but not run"))

    @contextlib.contextmanager
    def _failures_reported(self) -> Iterator[None]:
        try:
            try:
                yield
            except OSError as error:
                where = Path(error.filename).name if error.filename else self._bundle.folder
                raise ConversionError(
                    f"can't write or read '{where}': {error.strerror or error}.",
                    "Check the disk's free space and permissions.",
                ) from error
        except Exception as error:
            self._is_open = False
            known = (
                error
                if isinstance(error, TrtprepError)
                else TrtprepError(f"{type(error).__name__}: {first_line(error)}")
            )
            self.report.error, self.report.files = {"cause": known.cause, "remedy": known.remedy}, []
            known.report = self.report
            if not isinstance(error, InputError):
                self._bundle.keep_failure(self.report.to_json())
            raise
