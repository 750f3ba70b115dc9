"""Open whatever the user gave as a `Source`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from trtprep.errors import InputError
from trtprep.options.table import Options
from trtprep.sources import checkpoint, frozen_graph, keras_file, python_objects, saved_model, tflite
from trtprep.sources.contrib_ops import define_contrib_ops
from trtprep.sources.keras_file.user_code import import_names
from trtprep.sources.locate import Location
from trtprep.sources.model_file import ModelFile
from trtprep.sources.source import Source
from trtprep.sources.tf_trt import use_native_segments
from trtprep.tfbridge.ops import load_op_library


class _Format(NamedTuple):
    matches: Callable[[Any], bool]
    load: Callable[[Any, Options], Source]


# The first format that matches loads the model. The first row takes all that is not a file, so the others
# are given a `ModelFile`. The last three parse the file as a protobuf, so any other kind of file goes before them.
_FORMATS = (
    _Format(python_objects.matches, python_objects.load),
    _Format(keras_file.matches, keras_file.load),
    _Format(tflite.matches, tflite.load),
    _Format(frozen_graph.matches, frozen_graph.load),
    _Format(saved_model.matches, saved_model.load),
    _Format(checkpoint.matches, checkpoint.load),
)


def load_source(model: object, options: Options) -> Source:
    """Open a `Location`, a Keras model or a function."""
    for path in options.op_libraries:
        load_op_library(path)
    given = ModelFile(model) if isinstance(model, Location) else model
    load = next(each.load for each in _FORMATS if each.matches(given))
    if load is not keras_file.load:  # which imports the user's code itself, once it knows the file's Keras
        if options.weights:
            raise InputError("--weights is for a Keras architecture in JSON, and this is none.", "Drop --weights.")
        import_names(options.imports)
    source = load(given, options)
    if options.tags and source.format != saved_model.NAME:
        raise InputError(f"--tags is for a SavedModel, and this is a {source.format}.", "Drop --tags.")
    if options.signature and source.format not in (saved_model.NAME, tflite.NAME):
        raise InputError(
            f"--signature is for a SavedModel or a TFLite file, and this is a {source.format}.", "Drop --signature."
        )
    if isinstance(model, Location) and model.notice:
        source.notices.append(model.notice)
    source.notices += use_native_segments(source.graph_def)
    define_contrib_ops(source.graph_def)
    return source
