"""Which GPUs a TensorRT-RTX engine runs on, and what to do on the others.

A compute capability is written as in the settings: "SM86" is 8.6.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from trtprep.engine.cuda import Gpu
from trtprep.engine.trt_api import TURING
from trtprep.errors import ConversionError
from trtprep.options.build_settings import Settings

_JETSON_TARGETS = {
    "SM53": "jetpack4",  # Nano and TX1
    "SM62": "jetpack4",  # TX2
    "SM72": "jetpack4 or jetpack5",  # Xavier
    "SM87": "jetpack5, jetpack6 or jetpack7",  # Orin
    "SM101": "jetpack7",  # Thor, as CUDA 12 numbers it
    "SM110": "jetpack7",  # Thor
}
_OLDEST_FOR_TENSORRT_11 = 75


def settings_for(gpu: Gpu, settings: Settings, supported: Sequence[str]) -> Settings:
    """Return settings whose engine runs on this GPU, or refuse the GPU.

    `supported` are the compute capabilities that the installed TensorRT-RTX can build for.
    """
    if gpu.capability not in supported:
        cause, remedy = _not_supported(gpu, settings, supported)
        raise ConversionError(cause, f"{remedy}\nTo build for another machine, name its GPU: --compute-capability 8.6.")
    if _is_built_for(gpu, settings):
        return settings
    return dataclasses.replace(settings, compute_capabilities=[gpu.capability])


def _is_built_for(gpu: Gpu, settings: Settings) -> bool:
    """Do these settings cover this GPU? With none named, TensorRT-RTX builds for all that it supports but Turing."""
    if settings.compute_capabilities:
        return gpu.capability in settings.compute_capabilities
    return gpu.capability != TURING


def why_not_loaded(gpu: Gpu, settings: Settings, supported: Sequence[str]) -> ConversionError | None:
    """Return the error for an engine that did not load, if this GPU is the reason."""
    if gpu.capability not in supported:
        return ConversionError(*_not_supported(gpu, settings, supported))
    if _is_built_for(gpu, settings):
        return None
    built_for = _numbers(settings.compute_capabilities or [each for each in supported if each != TURING])
    return ConversionError(
        f"the engine is for compute capability {built_for}, and this GPU is {_described(gpu)}.",
        f"Build it for this GPU:  trtprep build DIR --compute-capability {_numbers([gpu.capability])}",
    )


def _not_supported(gpu: Gpu, settings: Settings, supported: Sequence[str]) -> tuple[str, str]:
    """Return the cause and the remedy."""
    cause = f"TensorRT-RTX does not run on this GPU, {_described(gpu)}. It takes {_numbers(supported)}."
    if targets := _JETSON_TARGETS.get(gpu.capability):
        return cause, f"Convert for this Jetson's JetPack, with --target {targets}, and run the bundle's build.sh."
    if int(gpu.capability.removeprefix("SM")) < _OLDEST_FOR_TENSORRT_11:
        return cause, "Install TensorRT 8.6, which still has such GPUs, and convert with --target trt8."
    install = "Install classic TensorRT with `pip install tensorrt-cu12`."
    if settings.compute_capabilities:  # `build` would take those from the bundle, and make the same engine
        return cause, f"{install} Then convert again, without --target and --compute-capability."
    return cause, f"{install} Then run `trtprep build` on the bundle, or convert without --target."


def _described(gpu: Gpu) -> str:
    return f"{gpu.name} (compute capability {_numbers([gpu.capability])})"


def _numbers(capabilities: Sequence[str]) -> str:
    """Write ["SM86", "SM120"] as "8.6, 12.0"."""
    return ", ".join(f"{each[2:-1]}.{each[-1]}" for each in capabilities)
