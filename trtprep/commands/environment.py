"""What every command that reads a model does first: settle the target, and then load TensorFlow."""

from __future__ import annotations

import dataclasses
import importlib
import sys

from trtprep.engine.machine import choose_target
from trtprep.errors import ConversionError, InputError
from trtprep.options.table import Options
from trtprep.report.progress import Progress
from trtprep.targets.table import TARGETS


def on_this_machine(asked: Options) -> tuple[Options, str | None]:
    """Return the options with a definite target, and the library that builds for it here, if one does."""
    target, library = choose_target(TARGETS.get(asked.target_name))
    if asked.deepstream and target.version is None:
        cause = f"--deepstream: DeepStream can't load an engine of {target.title}."
        raise InputError(cause, "Name the device's TensorRT, as in --target jetpack6.")
    return dataclasses.replace(asked, target=target.at_opset(asked.opset)), library


def load_conversion_stack(progress: Progress) -> None:
    """Import TensorFlow and ONNX. Call this before importing a step that reads or changes a graph."""
    progress("loading TensorFlow")
    was_imported = "tensorflow" in sys.modules
    try:
        import tensorflow as tf

        importlib.import_module("trtprep.commands.steps.store")  # it imports all that the others need
    except ModuleNotFoundError as error:
        raise ConversionError(
            f"reading a model needs the package '{error.name}', which is not installed.",
            "Install trtprep again with its [convert] extra, or convert on a workstation.",
        ) from None
    # TensorFlow would take the GPU memory that TensorRT needs. A program that already uses it keeps its own settings.
    if not was_imported:
        tf.config.set_visible_devices([], "GPU")
