"""Find the TensorRT that is on this machine."""

from __future__ import annotations

import importlib.util
import re
from dataclasses import dataclass
from pathlib import Path

from trtprep.engine.builder_records import Request
from trtprep.engine.child import run_child
from trtprep.engine.cuda import find_gpu, gpu_name
from trtprep.engine.failures import explain
from trtprep.errors import ConversionError
from trtprep.options.build_settings import Settings
from trtprep.targets.table import RTX, TARGETS, Target

CLASSIC_LIBRARY = "tensorrt"
RTX_LIBRARY = "tensorrt_rtx"
_JETSON_MARK = Path("/etc/nv_tegra_release")


@dataclass(frozen=True)
class Installed:
    """A TensorRT on this machine."""

    library: str
    version: str
    capabilities: tuple[str, ...] = ()  # that TensorRT-RTX can build for

    @property
    def title(self) -> str:
        product = RTX.title if self.library == RTX_LIBRARY else "TensorRT"
        return f"{product} {self.version}"

    @property
    def target(self) -> Target:
        """Return the newest target that this TensorRT builds for, or else the nearest."""
        if self.library == RTX_LIBRARY:
            return RTX
        classic = sorted((each for each in TARGETS.values() if each.version), key=lambda each: each.version or ())
        not_newer = [each for each in classic if each.version and each.version <= self._major_and_minor]
        for target in reversed(not_newer):
            if self.builds(target):
                return target
        return not_newer[-1] if not_newer else classic[0]

    def builds(self, target: Target) -> bool:
        if self.library == RTX_LIBRARY:
            return target is RTX
        if target.version is None:
            return False
        if target.is_jetson and not _JETSON_MARK.exists():
            return False
        is_same_major = target.version[0] == self._major_and_minor[0]
        return is_same_major and target.version <= self._major_and_minor

    @property
    def _major_and_minor(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self.version)[:2]))


def default_library() -> str:
    """Return the module to build with: classic TensorRT, unless TensorRT-RTX alone can build here."""
    if not importlib.util.find_spec(CLASSIC_LIBRARY):
        return RTX_LIBRARY
    if not importlib.util.find_spec(RTX_LIBRARY):
        return CLASSIC_LIBRARY
    # Classic TensorRT needs a GPU to build, and TensorRT-RTX does not.
    return CLASSIC_LIBRARY if gpu_name() else RTX_LIBRARY


def builder_of_bundle(target: Target, settings: Settings) -> Installed:
    """Return the TensorRT that builds a stored bundle here.

    A bundle for TensorRT-RTX goes to classic TensorRT, if that is installed, on a GPU that TensorRT-RTX lacks.
    """
    library = default_library()
    if target is RTX and library == CLASSIC_LIBRARY and importlib.util.find_spec(RTX_LIBRARY):
        rtx, gpu = ask_version(RTX_LIBRARY), find_gpu()
        if settings.compute_capabilities or gpu is None or gpu.capability in rtx.capabilities:
            return rtx
    return ask_version(library)


def ask_version(library: str) -> Installed:
    answer = run_child(Request(library))
    if answer.failure:
        raise explain(answer)
    return Installed(library, answer.version, tuple(answer.capabilities))


def choose_target(asked: Target | None) -> tuple[Target, str | None]:
    """Return the target, where None asks for this machine's, and the library that builds it here, if one does."""
    if asked is RTX:
        return RTX, RTX_LIBRARY
    if default_library() == RTX_LIBRARY:
        return (RTX, RTX_LIBRARY) if asked is None else (asked, None)
    installed = ask_version(CLASSIC_LIBRARY)
    if asked is None:
        return installed.target, CLASSIC_LIBRARY
    return asked, CLASSIC_LIBRARY if installed.builds(asked) else None


def require_library(library: str | None) -> None:
    """Refuse if the engine is to be built here, by a library that is not installed. None leaves it to a device."""
    if library is None or importlib.util.find_spec(library):
        return
    raise ConversionError(
        "TensorRT-RTX is not installed, so no engine can be built for it here.",
        "Name the machine that will build it, as in --target jetpack6, or stop at the ONNX file with --until export. "
        "To build here, on Linux or Windows on x86-64, run `pip install tensorrt-rtx-cu12`; "
        "on a Jetson, make the venv with --system-site-packages.",
    )
