"""Open a .tflite file as a `Source`: choose its signature, translate it, and name its tensors."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf

from trtprep.errors import InputError, first_line, listing, suggestion
from trtprep.graph.names import Namer
from trtprep.options.table import Options
from trtprep.sources.nodes import Ref
from trtprep.sources.source import Source
from trtprep.sources.tflite.constants import quantisation_of
from trtprep.sources.tflite.flatbuffer import (
    Damaged,
    Model,
    damaged,
    dtype_of,
    ints,
    op_name,
    read_model,
    shape_of,
    text,
)
from trtprep.sources.tflite.ops.custom import POOL_WITH_INDICES
from trtprep.sources.tflite.quantised import dequantised, quantised
from trtprep.sources.tflite.runtime import Held, Interpreted
from trtprep.sources.tflite.translate import Translator
from trtprep.sources.traced import add_restore_op
from trtprep.tfbridge.private import function_graph

_USUAL_SIGNATURE = "serving_default"


class _Signature(NamedTuple):
    """The graph to convert, and the positions of its inputs and outputs by their names."""

    key: str | None
    graph: int
    inputs: dict[str, int]
    outputs: dict[str, int]


def load_tflite(path: Path, options: Options, format: str) -> Source:
    model = read_model(path)
    signature = _chosen_signature(model, options.signature)
    try:
        return _translated(model, signature, format)
    except Damaged as reason:
        raise damaged(path, reason) from None
    except (ValueError, IndexError, KeyError, TypeError, AttributeError) as error:  # from the tables of a constant
        raise damaged(path, f"its parts don't fit each other ({first_line(error, 120)})") from None


def _chosen_signature(model: Model, asked: str | None) -> _Signature:
    signatures = {text(each.signatureKey): each for each in model.signatureDefs or ()}
    if asked is not None and asked not in signatures:
        known = f"Choose from {listing(signatures)}." if signatures else "It has none: drop --signature."
        raise InputError(f"--signature: the model has no signature '{asked}'.", suggestion(asked, signatures) or known)
    if asked is None and len(signatures) > 1 and _USUAL_SIGNATURE not in signatures:
        cause = f"the model has the signatures {listing(signatures)}."
        raise InputError(cause, "Choose one with --signature.", {"signature": next(iter(signatures))})
    key = asked or (_USUAL_SIGNATURE if _USUAL_SIGNATURE in signatures else next(iter(signatures), None))
    stated = signatures.get(key or "")
    position = stated.subgraphIndex if stated else 0
    graph = model.subgraphs[position]

    def named(positions: Iterable[int] | None, entries: Iterable[Any] | None) -> dict[str, int]:
        """Use the signature's keys, and the tensor's own name for any that it leaves out."""
        namer = Namer()
        keyed = [(text(each.name), each.tensorIndex) for each in entries or ()]
        pairs: list[tuple[str, int]] = []
        for at in dict.fromkeys(ints(positions)):
            pairs += [pair for pair in keyed if pair[1] == at] or [(text(graph.tensors[at].name) or f"tensor_{at}", at)]
        return {namer.claim(name): at for name, at in pairs}

    inputs, outputs = named(graph.inputs, stated and stated.inputs), named(graph.outputs, stated and stated.outputs)
    return _Signature(key, position, inputs, outputs)


def _translated(model: Model, signature: _Signature, format: str) -> Source:
    graph = model.subgraphs[signature.graph]
    held: dict[Ref, Held] = {}

    def hold(tensor: tf.Tensor, position: int, as_stored: bool = False) -> Ref:
        ref = Ref.parse(tensor.name)
        held[ref] = Held(position, None if as_stored else quantisation_of(graph.tensors[position]))
        return ref

    with function_graph("tflite").as_default() as translation:
        translator = Translator(model)
        inputs, fed = {}, {}
        for name, position in signature.inputs.items():
            tensor = graph.tensors[position]
            node_name = translator.node_name(name)
            placeholder = tf.raw_ops.Placeholder(dtype=dtype_of(tensor), shape=shape_of(tensor), name=f"{node_name}/")
            inputs[name] = hold(placeholder, position, as_stored=True)
            with tf.name_scope(f"{node_name}/"):
                quantisation = quantisation_of(tensor)
                fed[position] = dequantised(placeholder, quantisation) if quantisation else placeholder
        values = translator.graph(signature.graph, [fed[position] for position in ints(graph.inputs)])
        outputs = {}
        for name, position in signature.outputs.items():
            node_name = translator.node_name(f"{name}/output")
            with tf.name_scope(f"{node_name}/"), tf.control_dependencies(translator.variables.last_uses()):
                quantisation = quantisation_of(graph.tensors[position])
                result = quantised(values[position], quantisation) if quantisation else values[position]
                outputs[name] = hold(tf.identity(result, f"{node_name}/"), position, as_stored=True)

    hidden = _pool_indices(model, signature.graph)
    inner = {
        text(graph.tensors[position].name): hold(value, position)
        for position, value in values.items()
        if tf.is_tensor(value) and value.dtype != tf.variant and value.op.type != "Const" and position not in hidden
    }
    graph_def, saved = translation.as_graph_def(), translator.variables.saved
    restore = add_restore_op(graph_def, saved, translator.namer)
    runtime = Interpreted(model, signature.graph, held, graph_def)
    return Source(
        format, graph_def, inputs, outputs, inner, saved.get, restore, signature=signature.key, runtime=runtime
    )


def _pool_indices(model: Model, position: int) -> set[int]:
    """The delegate that runs MediaPipe's pools numbers their windows in a way of its own."""
    operators = model.subgraphs[position].operators
    return {ints(each.outputs)[1] for each in operators if op_name(model, each) == POOL_WITH_INDICES}
