"""Check and write an ONNX file, with one weight in memory at a time."""

from __future__ import annotations

from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trtprep.errors import ConversionError, first_line
from trtprep.export.tensors import Constant, remove_dead_nodes, walk
from trtprep.graph.names import PLUGIN_DOMAIN
from trtprep.version import __version__

MOST_INLINE_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the graph
_LENGTH_DELIMITED = 2


def write_onnx(graph: Any, path: Path) -> None:
    """Write the graph. Weights past protobuf's limit go beside it, in PATH.data."""
    remove_dead_nodes(graph)
    constants = {t.name: t for node in walk(graph) for t in node.inputs if isinstance(t, Constant)}
    large = [tensor for tensor in constants.values() if not tensor.weights.is_small]
    model = gs.export_onnx(graph, do_type_check=False, ir_version=9 if graph.opset > 18 else 8)
    model.producer_name, model.producer_version = "trtprep", __version__
    _forget_inner_shapes(model.graph)
    _declare_plugins(model, graph)
    for tensor in constants.values():
        if tensor.weights.is_small:
            model.graph.initializer.append(onnx.numpy_helper.from_array(tensor.weights.load(), tensor.name))
    _check(model, large)
    if sum(tensor.weights.nbytes for tensor in large) > MOST_INLINE_BYTES:
        _write_external(model, large, path)
    else:
        _write_inline(model, large, path)


def _forget_inner_shapes(graph: Any) -> None:
    """They served the layout pass. Every reader of the file infers its own."""
    del graph.value_info[:]
    for inner in (attr.g for node in graph.node for attr in node.attribute if attr.HasField("g")):
        _forget_inner_shapes(inner)


def _declare_plugins(model: Any, graph: Any) -> None:
    """No reader can infer what a plugin returns."""
    made = [tensor for node in graph.nodes if node.domain == PLUGIN_DOMAIN for tensor in node.outputs]
    for tensor in (tensor for tensor in made if tensor not in graph.outputs):
        kind = onnx.helper.np_dtype_to_tensor_dtype(tensor.dtype)
        model.graph.value_info.append(onnx.helper.make_tensor_value_info(tensor.name, kind, tensor.shape))
    if made and PLUGIN_DOMAIN not in (each.domain for each in model.opset_import):
        model.opset_import.add(domain=PLUGIN_DOMAIN, version=1)


def _header(tensor: Constant) -> Any:
    data_type = onnx.helper.np_dtype_to_tensor_dtype(tensor.dtype)
    return onnx.TensorProto(name=tensor.name, data_type=data_type, dims=tensor.shape)


def _check(model: Any, large: list[Constant]) -> None:
    """Run the full checker, with the large weights standing as inputs of the same type and shape."""
    count = len(model.graph.input)
    model.graph.input.extend(onnx.helper.make_tensor_value_info(t.name, _header(t).data_type, t.shape) for t in large)
    try:
        if not all(output.type.tensor_type.HasField("shape") for output in model.graph.output):
            for output, inferred in zip(model.graph.output, onnx.shape_inference.infer_shapes(model).graph.output):
                output.CopyFrom(inferred)
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise ConversionError(
            f"the exported ONNX is not valid: {first_line(error, 400)}.",
            "Cut that node off with --input or --output, or change its types or attributes in the model.",
        ) from None
    del model.graph.input[count:]


def _field_start(number: int, length: int) -> bytes:
    """Return the tag and the length that precede a bytes or message field."""
    encoded = bytearray([number << 3 | _LENGTH_DELIMITED])
    while length > 0x7F:
        encoded.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*encoded, length])


def _write_values(tensor: Constant, file: IO[bytes]) -> None:
    file.write(np.ascontiguousarray(tensor.weights.load()).reshape(-1).view(np.uint8).data)


def _write_inline(model: Any, large: list[Constant], path: Path) -> None:
    """Protobuf would hold every weight twice, so the fields that wrap them are framed here."""
    starts = []
    for tensor in large:
        size = tensor.weights.nbytes
        head = _header(tensor).SerializeToString() + _field_start(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, size)
        starts.append(_field_start(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, len(head) + size) + head)
    graph = model.graph.SerializeToString()
    model.ClearField("graph")
    length = len(graph) + sum(map(len, starts)) + sum(tensor.weights.nbytes for tensor in large)
    with path.open("wb") as file:
        file.write(model.SerializeToString() + _field_start(onnx.ModelProto.GRAPH_FIELD_NUMBER, length) + graph)
        for tensor, start in zip(large, starts):
            file.write(start)
            _write_values(tensor, file)


def _write_external(model: Any, large: list[Constant], path: Path) -> None:
    data = path.with_name(f"{path.name}.data")
    with data.open("wb") as file:
        for tensor in large:
            header = _header(tensor)
            header.data_location = onnx.TensorProto.EXTERNAL
            for key, value in {"location": data.name, "offset": file.tell(), "length": tensor.weights.nbytes}.items():
                header.external_data.add(key=key, value=str(value))
            model.graph.initializer.append(header)
            _write_values(tensor, file)
    path.write_bytes(model.SerializeToString())
