"""A stand-in for trtexec. It takes one version's flags, parses and prints as that does, and runs ONNX Runtime.

VERSION names the version, as 8.5 or 10.16. ANSWERS may name an .npz whose arrays replace the outputs of their names.
FAULTY_PROFILE keeps that to one profile.
Its habits follow samples/common of NVIDIA/TensorRT, on the branch of each release.
"""

import json
import os
import sys
from pathlib import Path

EVERYWHERE = """onnx saveEngine loadEngine minShapes optShapes maxShapes shapes timingCacheFile useDLACore
    allowGPUFallback noTF32 loadInputs exportOutput warmUp duration iterations verbose plugins"""
PINS = "precisionConstraints layerPrecisions layerOutputTypes"
# From each version on.
FLAGS = {
    (8, 0): "workspace buildOnly fp16 int8",
    (8, 4): f"workspace memPoolSize buildOnly fp16 int8 {PINS}",
    (8, 6): f"workspace memPoolSize buildOnly skipInference fp16 int8 staticPlugins {PINS}",
    (10, 0): f"memPoolSize skipInference fp16 int8 stronglyTyped staticPlugins profile useProfile {PINS}",
    (11, 0): "memPoolSize skipInference stronglyTyped staticPlugins profile useProfile",
}
VARYING_OPS = ("NonZero", "NonMaxSuppression")


def version_of(text):
    """A major version alone stands for a late release of it."""
    major, _, minor = {"10": "10.16", "11": "11.1"}.get(text, text).partition(".")
    return int(major), int(minor)


def banner(version):
    """Return the line that trtexec prints first, even for --help (logging.h)."""
    major, minor = version
    number = major * (10000 if major >= 10 else 1000) + minor * 100 + 1
    build = " [b26]" if version >= (10, 4) else ""
    return f"&&&& RUNNING TensorRT.trtexec [TensorRT v{number}]{build} # {' '.join(sys.argv)}"


def named(text, version):
    """Split NAME:VALUE,NAME:VALUE. A name ends at the last colon, or from 8.5 on may be quoted (sampleOptions.cpp)."""
    entries = {}
    for entry in filter(None, text.split(",")):
        parts = entry.split("'")
        if len(parts) > 1 and version >= (8, 5):
            assert len(parts) == 3, f"Found invalid number of quotes in {entry}"
            before, quoted, after = parts
            name = before + quoted
            value = after[1:]  # past the colon
        else:
            name, value = entry.rsplit(":", 1)
        entries[name] = value
    return entries


def shapes(text, version):
    """Every version strips the quotes from the names in a list of shapes."""
    entries = named(text, version).items()
    return {name.replace("'", ""): [int(size) for size in value.split("x")] for name, value in entries}


def profiles_in(arguments, version):
    """Return each profile's shapes by corner. After --profile=N, only the flags right behind it count for it."""
    starts = [at + 1 for at, argument in enumerate(arguments) if argument.startswith("--profile=")]
    assert [arguments[at - 1] for at in starts] == [f"--profile={number}" for number in range(len(starts))]
    profiles = []
    for group in [arguments[at : at + 3] for at in starts] or [arguments]:
        flags = dict(argument.removeprefix("--").partition("=")[::2] for argument in group)
        profiles.append({corner: shapes(flags.get(f"{corner}Shapes", ""), version) for corner in ("min", "opt", "max")})
    return profiles


def build(flags, version):
    import onnx

    assert not ("stronglyTyped" in flags and flags.keys() & {"fp16", "int8", "useDLACore"})
    assert flags.get("memPoolSize", "workspace:1").removeprefix("workspace:").isdecimal(), "a suffix is read as bytes"
    graph = onnx.load(flags["onnx"]).graph
    open_inputs = {each.name for each in graph.input if any(size.dim_param for size in each.type.tensor_type.shape.dim)}
    profiles = profiles_in(sys.argv[1:], version)
    assert all(set(corner) == open_inputs for profile in profiles for corner in profile.values())
    assert set(named(flags.get("layerPrecisions", ""), version)) <= {node.name for node in graph.node}
    Path(flags["saveEngine"]).write_text(
        json.dumps(flags | {"profiles": profiles, "onnx_path": str(Path(flags["onnx"]).absolute())})
    )


def read_inputs(flags, graph, version):
    import numpy as np
    import onnx

    given_shapes = shapes(flags.get("shapes", ""), version)
    files = named(flags.get("loadInputs", ""), version)
    if unknown := files.keys() - {each.name for each in graph.input}:
        sys.exit(f"Cannot find input tensor with name {unknown}")
    feeds = {}
    for each in graph.input:
        kind = each.type.tensor_type
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
        shape = given_shapes.get(each.name, [size.dim_value for size in kind.shape.dim])
        if 0 in shape:  # its buffer has one byte, which a file must fill (sampleInference.cpp, Bindings::addBinding)
            if each.name in files and version >= (8, 5) and not Path(files[each.name]).stat().st_size:
                sys.exit("Unexpected file size for input file")
            feeds[each.name] = np.empty(shape, dtype)
            continue
        stored = np.fromfile(files[each.name], "float32" if dtype == "float64" else dtype)
        feeds[each.name] = stored.reshape(shape).astype(dtype)
    return feeds


def printed(array, version):
    """Return the values as a C++ stream prints them: six digits, a bool as 0 or 1, and a NaN with its sign."""
    import numpy as np

    values = array.ravel()
    if array.dtype == "uint8" and version < (10, 16):  # as characters (sampleUtils.cpp)
        return b", ".join(bytes([value]) for value in values.tolist())
    if array.dtype.kind != "f":
        return ", ".join(str(int(value)) for value in values.tolist()).encode()
    words = [f"{value:.6g}" for value in values.tolist()]
    for at in np.flatnonzero(np.isnan(values) & np.signbit(values)):
        words[at] = "-nan"
    return ", ".join(words).encode()


def output_entry(name, array, version, varying_axes=()):
    """Return one output as --exportOutput writes it. `varying_axes` are those whose length depends on the data."""
    dimensions = "x".join("-1" if axis in varying_axes else str(size) for axis, size in enumerate(array.shape))
    values = printed(array, version)
    if varying_axes and version >= (10, 4):  # sampleInference.cpp, Binding::dump
        values = (
            f"Final shape is {'x'.join(map(str, array.shape))} reported by the output allocator.\n".encode() + values
        )
    elif varying_axes:  # the context's shape has a negative volume
        values = b""
    return (
        f'{{ "name" : "{name}"\n  , "dimensions" : "{dimensions}"\n  , "values" : [ '.encode() + values + b" ]\n  }\n"
    )


def exported(arrays, version, varying_axes=None):
    """Return the whole file. trtexec keeps its outputs in a hash table, so they are not in the model's order."""
    entries = [output_entry(name, arrays[name], version, (varying_axes or {}).get(name, ())) for name in arrays]
    return b"[\n  " + b", ".join(reversed(entries)) + b"]\n"


def varying_axes_of(graph):
    """Return each output's open axes that are no input's, if the graph makes a length from data."""
    if not any(node.op_type in VARYING_OPS for node in graph.node):
        return {}
    of_inputs = {size.dim_param for each in graph.input for size in each.type.tensor_type.shape.dim} - {""}
    return {
        each.name: [
            axis
            for axis, size in enumerate(each.type.tensor_type.shape.dim)
            if not size.HasField("dim_value") and size.dim_param not in of_inputs
        ]
        for each in graph.output
    }


def run(flags, version):
    import numpy as np
    import onnx
    from plain_session import plain_session

    built = json.loads(Path(flags["loadEngine"]).read_text())
    graph = onnx.load(built["onnx"]).graph
    number = int(flags.get("useProfile", 0))
    profile = built["profiles"][number]
    for name, shape in shapes(flags.get("shapes", ""), version).items():
        if not all(a <= size <= b for a, size, b in zip(profile["min"][name], shape, profile["max"][name])):
            sys.exit(f"The shape of {name} does not satisfy profile {number}")
    results = plain_session(built["onnx"]).run(None, read_inputs(flags, graph, version))
    arrays = {each.name: array for each, array in zip(graph.output, results)}
    if "ANSWERS" in os.environ and int(os.environ.get("FAULTY_PROFILE", number)) == number:
        arrays |= np.load(os.environ["ANSWERS"])
    Path(flags["exportOutput"]).write_bytes(exported(arrays, version, varying_axes_of(graph)))


def main():
    version = version_of(os.environ["VERSION"])
    print(banner(version), flush=True)
    flags = {}
    for argument in sys.argv[1:]:
        name, _, value = argument.removeprefix("--").partition("=")
        flags[name] = value
    if "help" in flags:  # answered before the slow imports, which is why those are in the functions
        return
    known = FLAGS[max(first for first in FLAGS if first <= version)]
    if unknown := set(flags) - {*EVERYWHERE.split(), *known.split()}:
        sys.exit(f"Unknown option: {unknown}")
    if "onnx" in flags:
        build(flags, version)
    else:
        run(flags, version)


if __name__ == "__main__":
    main()
