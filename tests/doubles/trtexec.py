"""A stand-in for trtexec. It takes one version's flags, parses them as that does, and runs ONNX Runtime."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

EVERYWHERE = """onnx saveEngine loadEngine minShapes optShapes maxShapes shapes timingCacheFile useDLACore
    allowGPUFallback noTF32 loadInputs exportOutput warmUp duration iterations"""
PINS = "precisionConstraints layerPrecisions layerOutputTypes"
FLAGS = {
    "8.2": "workspace buildOnly fp16 int8 plugins",
    "8.5": f"memPoolSize buildOnly fp16 int8 plugins {PINS}",
    "8.6": f"memPoolSize skipInference fp16 int8 staticPlugins {PINS}",
    "10": f"memPoolSize skipInference fp16 int8 stronglyTyped staticPlugins {PINS}",
    "11": "memPoolSize skipInference stronglyTyped staticPlugins",
}


def named(text):
    """Split NAME:VALUE,NAME:VALUE. A name is quoted, or else ends at the last colon."""
    entries = {}
    for entry in filter(None, text.split(",")):
        parts = entry.split("'")
        assert len(parts) in (1, 3), f"Found invalid number of quotes in {entry}"
        name, value = (parts[0] + parts[1], parts[2][1:]) if len(parts) == 3 else entry.rsplit(":", 1)
        entries[name] = value
    return entries


def shapes(text):
    return {name: [int(size) for size in value.split("x")] for name, value in named(text).items()}


def build(flags):
    assert not ("stronglyTyped" in flags and flags.keys() & {"fp16", "int8", "useDLACore"})
    assert flags.get("memPoolSize", "workspace:1").removeprefix("workspace:").isdecimal(), "a suffix is read as bytes"
    graph = onnx.load(flags["onnx"]).graph
    open_inputs = {each.name for each in graph.input if any(size.dim_param for size in each.type.tensor_type.shape.dim)}
    assert all(set(shapes(flags.get(f"{corner}Shapes", ""))) == open_inputs for corner in ("min", "opt", "max"))
    assert set(named(flags.get("layerPrecisions", ""))) <= {node.name for node in graph.node}
    Path(flags["saveEngine"]).write_text(json.dumps(flags))


def run(flags, version):
    built = json.loads(Path(flags["loadEngine"]).read_text())
    graph, feeds = onnx.load(built["onnx"]).graph, {}
    for each in graph.input:
        kind = each.type.tensor_type
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
        shape = shapes(flags.get("shapes", "")).get(each.name, [size.dim_value for size in kind.shape.dim])
        stored = np.fromfile(named(flags["loadInputs"])[each.name], "float32" if dtype == "float64" else dtype)
        feeds[each.name] = stored.reshape(shape).astype(dtype)
    entries, varies = [], any(node.op_type == "NonZero" for node in graph.node) and version in ("10", "11")
    for each, array in zip(graph.output, onnxruntime.InferenceSession(built["onnx"]).run(None, feeds)):
        dimensions = "x".join(map(str, array.shape))
        remark = f"Final shape is {dimensions} reported by the output allocator.\n" if varies else ""
        values = ", ".join(f"{value:.6g}" if array.dtype.kind == "f" else str(int(value)) for value in array.ravel())
        entries.append(
            f'{{ "name" : "{each.name}"\n  , "dimensions" : "{"-1" if varies else dimensions}"\n'
            f'  , "values" : [ {remark}{values} ]\n  }}\n'
        )
    Path(flags["exportOutput"]).write_text(f"[\n  {', '.join(entries)}]\n")


if __name__ == "__main__":
    given = dict((*argument.removeprefix("--").split("=", 1), "")[:2] for argument in sys.argv[1:])
    if unknown := set(given) - {*EVERYWHERE.split(), *FLAGS[os.environ["VERSION"]].split()}:
        sys.exit(f"Unknown option: {unknown}")
    build(given) if "onnx" in given else run(given, os.environ["VERSION"])
