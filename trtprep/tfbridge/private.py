"""All that trtprep takes from outside TensorFlow's public API. A new TensorFlow may need changes here, and only here.

ruff refuses these imports in any other file of the package.
"""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.function_pb2 import FunctionDef, FunctionDefLibrary
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.op_def_pb2 import OpDef
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow.core.framework.tensor_shape_pb2 import TensorShapeProto
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef, TensorInfo
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import op_def_registry

__all__ = [
    "AttrValue",
    "FunctionDef",
    "FunctionDefLibrary",
    "GraphDef",
    "MetaGraphDef",
    "NodeDef",
    "OpDef",
    "SavedModel",
    "TensorInfo",
    "TensorProto",
    "TensorShapeProto",
    "call_flat",
    "eagerly",
    "execute_op",
    "function_graph",
    "registered_op",
    "shape_attribute",
    "tflite_schema",
    "without_grappler",
]


def registered_op(op: str) -> OpDef | None:
    return op_def_registry.get(op)


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Run ops at once, even in a program that has turned eager execution off."""
    with context.eager_mode():
        yield


@contextlib.contextmanager
def without_grappler() -> Iterator[None]:
    """Call functions as they are written, in this thread. Grappler's constant folding changes some models' answers."""
    current = context.context()
    before, config = current.function_call_options, current.config
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
    current.function_call_options = context.FunctionCallOptions(before.executor_type, config)
    try:
        yield
    finally:
        current.function_call_options = before


def execute_op(
    op: str, output_count: int, tensors: Sequence[tf.Tensor], flat_attrs: Sequence[object]
) -> list[tf.Tensor]:
    """Run one kernel eagerly. `flat_attrs` has each attribute's name followed by its value."""
    return list(execute.execute(op.encode(), output_count, tensors, tuple(flat_attrs), context.context()) or ())


def shape_attribute(shape: Sequence[int | None] | None) -> object:
    """Return a shape as `execute_op` takes it."""
    return execute.make_shape(shape, "shape")


def function_graph(name: str) -> tf.Graph:
    """Return a graph like a traced function's. In it, loops are While ops even if the program has turned those off."""
    return tf.__internal__.FuncGraph(name)


def call_flat(function: tf.types.experimental.ConcreteFunction, tensors: Sequence[tf.Tensor]) -> object:
    """Call a concrete function on its inputs in order, whatever structure its arguments have."""
    return function._call_flat(list(tensors), function.captured_inputs)


def tflite_schema() -> Any:
    """Return the module that is generated from TFLite's schema, in the version of TensorFlow's own interpreter."""
    return importlib.import_module("tensorflow.lite.python.schema_py_generated")
