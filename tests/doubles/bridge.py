"""Run an ONNX file for a Python that is too old for ONNX Runtime. An array travels as its type, shape and bytes."""

import contextlib
import pickle
import sys

import numpy as np
from plain_session import plain_session


def send(message):
    pickle.dump(message, sys.stdout.buffer, 2)
    sys.stdout.buffer.flush()


def described(tensor):
    dtype = tensor.type.removeprefix("tensor(").removesuffix(")")
    shape = tuple(size if isinstance(size, int) else -1 for size in tensor.shape)
    return tensor.name, "float32" if dtype in ("float", "double") else dtype, shape  # TensorRT has no float64


def answers(session, feeds):
    """Return None if the shapes contradict each other."""
    given = {name: np.ndarray(shape, dtype, raw) for name, (dtype, shape, raw) in feeds.items()}
    given |= {each.name: given[each.name].astype(float) for each in session.get_inputs() if "double" in each.type}
    try:
        arrays = [a.astype("float32") if a.dtype == float else a for a in session.run(None, given)]
    except Exception:
        return None
    return {each.name: (a.dtype.name, a.shape, a.tobytes()) for each, a in zip(session.get_outputs(), arrays)}


if __name__ == "__main__":
    loaded = plain_session(sys.argv[1])
    send([list(map(described, tensors)) for tensors in (loaded.get_inputs(), loaded.get_outputs())])
    with contextlib.suppress(EOFError):
        while True:
            send(answers(loaded, pickle.load(sys.stdin.buffer)))
