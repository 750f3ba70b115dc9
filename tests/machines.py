"""Stand in for hardware and libraries that the machine which runs the tests may lack."""

import contextlib
import importlib.util
import os
import sys
from pathlib import Path

import pytest

from tests.support import TESTS

DOUBLES = TESTS / "doubles"
BINDINGS = Path(sys.prefix, "bindings")  # NVIDIA's own, from scripts/fetch_bindings.sh
CUDA_LIBRARIES = ["bindings", "pycuda"]


@contextlib.contextmanager
def doubled_gpu(cuda_library, monkeypatch, libraries=("classic",)):
    """Put a GPU on this machine, and yield it.

    `libraries` are the doubles of TensorRT to add: "classic", "classic_8_2", and "rtx", which takes the place of the
    real TensorRT-RTX, which builds without a GPU and can't run.
    """
    folders = [DOUBLES, DOUBLES / cuda_library, *(DOUBLES / name for name in libraries)]
    monkeypatch.setattr(sys, "path", [*map(str, folders), *sys.path])
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, folders)))

    def is_doubled(name):
        package = name.partition(".")[0]
        if package == "tensorrt_rtx":
            return "rtx" in libraries
        return package in ("cuda", "pycuda", "tensorrt", "device", "mirror", "engine_double")

    # The real cuda-bindings is compiled, and can't be imported twice.
    real = {name: sys.modules.pop(name) for name in list(sys.modules) if is_doubled(name)}
    if cuda_library == "pycuda":
        sys.modules.update({name: module for name, module in real.items() if name.startswith("cuda")})
    device = importlib.import_module("device").GPU
    try:
        yield device
    finally:
        for name in list(filter(is_doubled, sys.modules)):
            del sys.modules[name]
        sys.modules.update(real)
    assert device.depth == 0


def python_3_6():
    """Return JetPack 4's Python, or skip the test."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    return next(pyenv.glob("versions/3.6.*/bin/python"), None) or pytest.skip("this needs a Python 3.6 from pyenv")


def load_module(path):
    description = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(description)
    description.loader.exec_module(module)
    return module
