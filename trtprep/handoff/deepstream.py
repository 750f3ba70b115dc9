"""Write a configuration for DeepStream's nvinfer element, which feeds the engine and hands on its raw outputs."""

from __future__ import annotations

from trtprep.bundle.files import DEEPSTREAM, ENGINE, SCRIPT
from trtprep.bundle.folder import Bundle
from trtprep.bundle.manifest import Manifest
from trtprep.errors import listing
from trtprep.report.model import Stage

_NETWORK_MODES = {"fp32": 0, "int8": 1, "fp16": 2}
_RGB, _BGR, _GREY = 0, 1, 2
_BILINEAR = 1  # the default is the nearest pixel
_NO_PARSING = 100  # the network type "other"


def add_configuration(bundle: Bundle, manifest: Manifest, stage: Stage) -> None:
    bundle.path(DEEPSTREAM).write_text(configuration(manifest), "utf-8", newline="\n")
    stage.notice(
        f"{DEEPSTREAM} has not been run: no DeepStream was at hand. Its resize is not TensorFlow's to the bit."
    )
    batch = manifest.inputs[0].shape[:1] if manifest.inputs[0].shape else []
    shapes = {each.name: each.shape or [] for each in manifest.outputs}
    if misread := [name for name, shape in shapes.items() if shape[:1] != batch or -1 in shape[1:]]:
        stage.notice(
            f"nvinfer takes an output's first axis for the batch, and needs its other sizes fixed. "
            f"So it may misread {listing(misread)}."
        )
    if stored := [each.name for each in manifest.inputs if each.stored]:
        stage.notice(f"nvinfer feeds only the picture. It needs a library of your own to feed {listing(stored)}.")
    bundle.write_manifest(manifest)


def configuration(manifest: Manifest) -> str:
    """Return the file's text, for the engine's first input and its first profile."""
    image = manifest.inputs[0]
    frame = image.frame
    assert frame and image.shape
    profile = image.profiles[0] if image.profiles else image.profile
    batch, *sizes = profile["opt"] if profile else image.shape
    channels, height, width = sizes if frame["channels_first"] else [sizes[2], *sizes[:2]]
    is_letterbox, normalises = frame["fit"] == "letterbox", "normalise" in frame["by_nvinfer"]
    colours = _BGR if frame["model_bgr"] else _RGB
    keys: dict[str, object] = {
        "gie-unique-id": 1,
        "process-mode": 1,
        "model-engine-file": ENGINE,
        "network-mode": _NETWORK_MODES[manifest.precision],
        "batch-size": batch,
        "network-input-order": 0 if frame["channels_first"] else 1,
        "infer-dims": f"{channels};{height};{width}",  # in this order, whatever the input's is
        "model-color-format": _GREY if channels == 1 else colours,
        "scaling-filter": _BILINEAR,
        "maintain-aspect-ratio": int(is_letterbox),
        "symmetric-padding": int(is_letterbox),
        "net-scale-factor": 1 / frame["std"][0] if normalises else 1.0,
        "offsets": ";".join(str(mean if normalises else 0.0) for mean in frame["mean"]),
        "network-type": _NO_PARSING,
        "output-tensor-meta": 1,
    }
    if manifest.settings.dla is not None:
        keys |= {"enable-dla": 1, "use-dla-core": manifest.settings.dla}
    lines = [
        "# For DeepStream 6 or later. This file has not been run with DeepStream.",
        f"# Run `sh {SCRIPT}` on the device first, to make {ENGINE}.",
        "# Each frame's outputs are attached to it as NvDsInferTensorMeta.",
        *([] if normalises else ["# The engine itself takes off the mean and divides by the std."]),
        *([] if "fit" in frame["by_nvinfer"] else ["# The engine itself crops and resizes the frame."]),
        "[property]",
        *(f"{key}={value}" for key, value in keys.items()),
    ]
    return "\n".join(lines) + "\n"
