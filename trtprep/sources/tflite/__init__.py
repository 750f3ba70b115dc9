"""A TensorFlow Lite file. Its ops are written out in TensorFlow's, and its own interpreter is the reference."""

from __future__ import annotations

from trtprep.options.table import Options
from trtprep.sources.model_file import ModelFile
from trtprep.sources.source import Source

NAME = "TFLite model"


def matches(file: ModelFile) -> bool:
    return file.location.kind == "tflite"


def load(file: ModelFile, options: Options) -> Source:
    from trtprep.sources.tflite.loader import load_tflite  # most runs need none of it

    return load_tflite(file.path, options, NAME)
