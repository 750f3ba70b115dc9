"""What a bundle is, as manifest.json stores it. Keys that were added within a format have defaults."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from trtprep.bundle.files import MANIFEST
from trtprep.errors import InputError, first_line
from trtprep.options.build_settings import Settings
from trtprep.options.named_sizes import Axis, NamedSizes
from trtprep.options.profile import Profile
from trtprep.options.shapes import Sum, covering
from trtprep.report.model import Tensor
from trtprep.targets.table import TARGETS
from trtprep.version import __version__

FORMAT = 1

T = TypeVar("T")


@dataclass
class Built:
    """Everything but the model that decides what an engine is."""

    library: str
    version: str
    gpu: str | None
    settings: Settings
    profiles: list[Profile]
    plugin_hashes: list[str]

    @property
    def profile(self) -> Profile:
        """Return the smallest profile that covers all of the engine's. It is tuned as the first is."""
        ranges = {name: [profile.ranges[name] for profile in self.profiles] for name in self.profiles[0].ranges}
        return Profile({name: tuple(map(covering, zip(*each))) for name, each in ranges.items()})


@dataclass
class Manifest:
    target: str
    precision: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    versions: dict[str, str]
    files: dict[str, str] = field(default_factory=dict)  # the SHA-256 of each, by name
    is_batched: bool = False  # does every input and output lead with the same open batch?
    rtol: float | None = None
    atol: float | None = None
    needs_its_batch_range: bool = False  # is model.onnx right only for the batches that it was converted for?
    is_half: bool = False  # does the source itself compute in 16 bits?
    allows_fp16: bool = False  # may what is not INT8 run in FP16? Only weak typing needs to be told
    fp32_nodes: list[str] = field(default_factory=list)  # ONNX nodes that an FP16 engine must keep in FP32
    golden_errors: dict[str, float] = field(default_factory=dict)  # what the precision costs on the golden sample
    golden_shares: dict[str, float] = field(default_factory=dict)  # the same as a share of the tolerance
    is_quantised: bool = False  # is the source a full-integer model, whose right runs differ from each other?
    allowances: dict[str, float] = field(default_factory=dict)  # if so, what each element of an output may be off by
    detections: list[str] = field(default_factory=list)  # the outputs that follow an NMS
    unbuildable: list[str] = field(default_factory=list)  # why the target can't build model.onnx, with the remedies
    settings: Settings = field(default_factory=Settings)
    built: Built | None = None

    @property
    def profile(self) -> Profile:
        """Return the profile that the model was converted for. If there are several, this covers them all."""
        return Profile.from_stored({tensor.name: tensor.profile for tensor in self.inputs if tensor.profile})

    @property
    def profiles(self) -> list[Profile]:
        """Return each profile that the model was checked for. There is at least one."""
        count = max((len(tensor.profiles) for tensor in self.inputs), default=0)
        whole = self.profile.to_stored()
        return [
            Profile.from_stored(whole | {each.name: each.profiles[number] for each in self.inputs if each.profiles})
            for number in range(max(count, 1))
        ]

    @property
    def ties(self) -> NamedSizes:
        """Return the axes of the inputs that are tied. Their ranges are in `profiles`."""
        axes: dict[Axis, Sum] = {}
        for tensor in self.inputs:
            for tie in tensor.ties:
                axis = Axis(tensor.name, tie["axis"])
                before = axes.get(axis, Sum(()))
                axes[axis] = Sum.of([*before.names, tie["size"]], before.offset + tie["offset"])
        return NamedSizes(axes)

    def for_sample(self, profile: int) -> Manifest:
        """Return a copy that has what the precision costs on this profile's golden sample, where that was measured.

        A full-integer model's detections and class numbers are judged by the rules of INT8, in any precision.
        """
        return dataclasses.replace(
            self,
            precision="int8" if self.is_quantised else self.precision,
            golden_errors=self.golden_errors | with_prefix(profile_prefix(profile), self.golden_errors),
            golden_shares=self.golden_shares | with_prefix(profile_prefix(profile), self.golden_shares),
        )

    def to_json(self) -> str:
        content = {"format": FORMAT, "trtprep": __version__, **dataclasses.asdict(self)}
        if self.built:
            # Readers of format 1 expect one profile under "profiles".
            content["built"]["profiles"] = self.built.profile.to_stored()
            if len(self.built.profiles) > 1:
                content["built"]["each_profile"] = [profile.to_stored() for profile in self.built.profiles]
        return json.dumps(content, indent=1) + "\n"


def profile_prefix(profile: int) -> str:
    """Return what the keys about a profile's golden sample start with."""
    return f"profile{profile}/" if profile else ""


def with_prefix(prefix: str, table: Mapping[str, T]) -> dict[str, T]:
    """Return the entries whose keys start with the prefix, without it."""
    return {key.removeprefix(prefix): value for key, value in table.items() if key.startswith(prefix)}


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        raise InputError(f"'{folder}' is not a bundle: it has no {MANIFEST}.", "Give the folder that `convert` wrote.")
    try:
        content = json.loads(path.read_bytes())
        if content["format"] != FORMAT or content["target"] not in TARGETS:
            raise InputError(f"'{folder}' holds a bundle from a newer trtprep.", "Upgrade trtprep here.")
        for role in ("inputs", "outputs"):
            content[role] = [_record(Tensor, each) for each in content[role]]
        content["settings"] = _record(Settings, content.get("settings", {}))
        if built := content.get("built"):
            built["settings"] = _record(Settings, built["settings"])
            built["profiles"] = list(map(Profile.from_stored, built.get("each_profile") or [built["profiles"]]))
            content["built"] = _record(Built, built)
        manifest = _record(Manifest, content)
        manifest.files = dict(manifest.files)  # fails here if it is no table
        _check_sizes(manifest)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(
            f"'{path}' is damaged ({type(error).__name__}: {first_line(error)}).", "Copy the bundle again."
        ) from None
    return manifest


def _check_sizes(manifest: Manifest) -> None:
    """Raise ValueError or LookupError unless the profiles and ties are whole, and fit their inputs."""
    profiles = manifest.profiles
    for tensor in manifest.inputs:
        rank = len(tensor.shape or [])
        if tensor.profiles and any(len(profile.ranges[tensor.name]) != rank for profile in profiles):
            raise ValueError(f"a profile of '{tensor.name}' has another rank")
        for tie in tensor.ties:
            if tie["axis"] not in range(rank) or not isinstance(tie["size"], str) or not isinstance(tie["offset"], int):
                raise ValueError(f"'{tensor.name}' can't have the tie {tie}")


def _record(kind: type[T], content: dict[str, Any]) -> T:
    """Make a dataclass from a JSON object, less any keys that a later trtprep has added."""
    assert dataclasses.is_dataclass(kind)
    names = [each.name for each in dataclasses.fields(kind)]
    return kind(**{name: content[name] for name in names if name in content})
