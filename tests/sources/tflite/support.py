"""Make .tflite files, with TFLite's converter or by hand, and run them beside their ONNX."""

import warnings
from collections import Counter

import flatbuffers
import numpy as np
import onnx
import onnxruntime
import tensorflow as tf

import trtprep
from trtprep.sources.tflite.flatbuffer import op_name, schema

from tests.support import assert_close

_LAST_SHORT_CODE = 127  # the older field for an op's number is one byte


def converter_of(function, *specs, flex=False, owner=None):
    """Return TFLite's converter for a function of the specs. `owner` is the object that holds its variables."""
    traced = tf.function(function, autograph=False)
    module = tf.Module()
    module.kept = traced, owner
    converter = tf.lite.TFLiteConverter.from_concrete_functions([traced.get_concrete_function(*specs)], module)
    if flex:
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS, tf.lite.OpsSet.SELECT_TF_OPS]
        converter._experimental_lower_tensor_list_ops = False
    return converter


def tflite_of(function, *specs, **options):
    """Return the bytes of the function as a .tflite file."""
    return converter_of(function, *specs, **options).convert()


def ops_in(content):
    """Count the ops of all graphs of a .tflite file, by name."""
    model = schema.ModelT.InitFromObj(schema.Model.GetRootAs(content, 0))
    return Counter(op_name(model, each) for graph in model.subgraphs for each in graph.operators or ())


def interpreted(content, *calls, delegates=False):
    """Run one interpreter on each list of inputs in turn. Return a list of outputs for each."""
    resolvers = tf.lite.experimental.OpResolverType
    kernels = resolvers.AUTO if delegates else resolvers.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # that the interpreter is moving to a package of its own
        interpreter = tf.lite.Interpreter(model_content=content, experimental_op_resolver_type=kernels)
    results, shapes = [], None
    for arrays in calls:
        places = [each["index"] for each in interpreter.get_input_details()]
        if shapes != (shapes := [np.shape(each) for each in arrays]):
            for place, shape in zip(places, shapes, strict=True):
                interpreter.resize_tensor_input(place, shape)
            interpreter.allocate_tensors()
        for place, array in zip(places, arrays, strict=True):
            interpreter.set_tensor(place, array)
        interpreter.invoke()
        results.append([interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()])
    return results


def exported(content, folder, **options):
    """Convert the bytes with trtprep, by default without building an engine. Return the path of the ONNX file."""
    (folder / "model.tflite").write_bytes(content)
    trtprep.convert(folder / "model.tflite", folder / "out", **{"until": "export", **options})
    return folder / "out" / "model.onnx"


def onnx_ops(path):
    """Count the ops of an ONNX file's main graph, by name."""
    return Counter(node.op_type for node in onnx.load(path).graph.node)


def run_onnx(path, arrays):
    """Run an ONNX file on a list of its inputs."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return session.run(None, {each.name: array for each, array in zip(session.get_inputs(), arrays, strict=True)})


def assert_as_interpreter(content, folder, *samples, **options):
    """Convert, compare the ONNX with the interpreter on each list of inputs, and return the ONNX file's path.

    A sample may also be a dict, by the names of the function's arguments.
    """
    path = exported(content, folder, **options)
    names = [each.name for each in onnx.load(path).graph.input]
    for sample in samples:
        arrays = [np.asarray(sample[name]) for name in names] if isinstance(sample, dict) else sample
        assert_close(run_onnx(path, arrays), interpreted(content, arrays)[0])
    return path


def assert_streams(content, folder, *calls):
    """Convert a model of one input with --state io, and compare a series of calls. Return the ONNX file's path."""
    path = exported(content, folder, state="io")
    with np.load(path.parent / "constants.npz") as stored:
        states = [stored[f"state_{place}"] for place in range(len(stored))]
    for x, wanted in zip(calls, interpreted(content, *([x] for x in calls))):
        results = run_onnx(path, [x, *states])
        assert_close(results[: len(wanted)], wanted)
        states = results[len(wanted) :]
    return path


def table(name, /, **fields):
    """Return one of the schema's tables, such as  table("Conv2DOptions", strideW=2)."""
    made = getattr(schema, f"{name}T")()
    for field, value in fields.items():
        assert hasattr(made, field), field
        setattr(made, field, value)
    return made


class Builder:
    """Builds a model by hand. Its methods add to the newest graph, and a tensor is its position there."""

    def __init__(self):
        self.model = table("Model", version=3, operatorCodes=[], subgraphs=[], buffers=[table("Buffer")])
        self.new_graph()

    def new_graph(self):
        self.graph = table("SubGraph", tensors=[], operators=[], inputs=[], outputs=[])
        self.model.subgraphs.append(self.graph)

    def tensor(self, shape=(), dtype="float32", **fields):
        """A size may be None. `fields` are the schema's, such as isVariable or quantization."""
        own = {
            "name": f"t{len(self.graph.tensors)}",
            "shape": [1 if size is None else size for size in shape],
            "shapeSignature": [-1 if size is None else size for size in shape] if None in shape else None,
            "type": getattr(schema.TensorType, str(dtype).upper()),
        }
        self.graph.tensors.append(table("Tensor", **own | fields))
        return len(self.graph.tensors) - 1

    def input(self, shape=(), dtype="float32", **fields):
        self.graph.inputs.append(self.tensor(shape, dtype, **fields))
        return self.graph.inputs[-1]

    def constant(self, array, **fields):
        self.model.buffers.append(table("Buffer", data=np.frombuffer(array.tobytes(), "uint8")))
        return self.tensor(array.shape, array.dtype, buffer=len(self.model.buffers) - 1, **fields)

    def op(self, name, inputs, outputs, options=None, custom=None):
        """Add an op and return its outputs. An input may be an array, or None. `custom` is a custom op's options."""
        number = getattr(schema.BuiltinOperator, name if custom is None else "CUSTOM")
        code = table("OperatorCode", builtinCode=number, deprecatedBuiltinCode=min(number, _LAST_SHORT_CODE))
        read = [-1 if each is None else each if isinstance(each, int) else self.constant(each) for each in inputs]
        operator = table("Operator", opcodeIndex=len(self.model.operatorCodes), inputs=read, outputs=list(outputs))
        if custom is not None:
            code.customCode, operator.customOptions = name, np.frombuffer(custom, "uint8")
        if options is not None:
            kind = type(options).__name__.removesuffix("T")
            union = "" if hasattr(schema.BuiltinOptions, kind) else "2"
            setattr(operator, f"builtinOptions{union}", options)
            setattr(operator, f"builtinOptions{union}Type", getattr(getattr(schema, f"BuiltinOptions{union}"), kind))
        self.model.operatorCodes.append(code)
        self.graph.operators.append(operator)
        return list(outputs)

    def output(self, *tensors):
        self.graph.outputs.extend(tensors)

    def content(self):
        builder = flatbuffers.Builder(1024)
        builder.Finish(self.model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())


class State:
    """Stands for a recurrent op's variable among the inputs of `one_op`."""

    def __init__(self, *shape):
        self.shape = shape


def one_op(name, inputs, options=None, outputs=("float32",), custom=None):
    """Return a model of one op. Each input is a TensorSpec to feed, an array, a `State` or None. Outputs are dtypes."""
    builder = Builder()

    def operand(each):
        if isinstance(each, tf.TensorSpec):
            return builder.input(list(each.shape), each.dtype.name)
        return builder.tensor(each.shape, isVariable=True) if isinstance(each, State) else each

    operands = [operand(each) for each in inputs]
    builder.output(*builder.op(name, operands, [builder.tensor(dtype=each) for each in outputs], options, custom))
    return builder.content()
