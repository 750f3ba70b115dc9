"""What both building and running must know of TensorRT's bindings. The builder's process imports this without trtprep.

What a TensorRT can do is found from its attributes, since TensorRT-RTX has version numbers of its own.
"""

from __future__ import annotations

from typing import Any

# The bindings have no type stubs, and which of them is imported is decided at run time.
TrtModule = Any
TrtObject = Any

TURING = "SM75"


def is_rtx(trt: TrtModule) -> bool:
    return hasattr(trt, "ComputeCapability")


def rtx_capabilities(trt: TrtModule) -> list[str]:
    """Return the compute capabilities that TensorRT-RTX can build for, as "SM86". Classic TensorRT names none."""
    if not is_rtx(trt):
        return []
    return [name for name in trt.ComputeCapability.__members__ if name.startswith("SM")]
