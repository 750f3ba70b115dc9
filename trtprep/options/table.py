"""The options of a conversion. Each is declared here and nowhere else: flags, recipes and keywords follow from this."""

from __future__ import annotations

import dataclasses
import functools
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from numpy.typing import ArrayLike

from trtprep.errors import InputError, listing, suggestion
from trtprep.options import readers
from trtprep.options.asked_sizes import AskedProfile, TypedProfile, asked_profiles, covering_shapes
from trtprep.options.build_settings import Settings
from trtprep.options.frames import FITS, FrameShape, read_deviations, read_frames, read_means
from trtprep.options.named_sizes import BATCH
from trtprep.options.option import Group, Option
from trtprep.options.readers import OPSETS, UserFunction, one_of
from trtprep.options.shapes import DEFAULT_BATCH, Dimensions, Range, TypedShape, covering
from trtprep.targets.table import RTX, TARGETS, Target

STAGES = ("freeze", "rewrite", "export", "build")
ADDN_MODES = ("auto", "placeholder", "broadcast")
STATE_MODES = ("saved", "io")
PRECISIONS = ("fp32", "fp16", "int8")
CALIBRATIONS = ("auto", "max", "percentile", "entropy", "mse")
DEFAULT_METRIC_DROP = 0.01
TARGET_NAMES = ("auto", *TARGETS)
DEFAULT_TIMEOUT = 30

Keywords = Mapping[str, object]  # options as they were given, by keyword, before they are read


@dataclass(frozen=True)
class Options:
    """Checked options. Each field has its type, how users give it, and its default."""

    # fmt: off
    typed_inputs: Annotated[dict[str, TypedShape | None], Option(
        "input", Group.MODEL, "NAME[=SHAPE]", "fix an input's shape, or cut at an inner tensor", readers.inputs,
        repeats=True, takes_table=True,
    )] = field(default_factory=dict)
    outputs: Annotated[tuple[str, ...], Option(
        "output", Group.MODEL, "NAME", "a signature key or a tensor; found if left out", readers.names, repeats=True,
    )] = ()
    signature: Annotated[str | None, Option(
        "signature", Group.MODEL, "KEY", "default: serving_default, or the only one",
    )] = None
    tags: Annotated[frozenset[str] | None, Option(
        "tags", Group.MODEL, "A,B", "default: serve", readers.name_set, takes_list=True,
    )] = None
    bindings: Annotated[dict[str, ArrayLike], Option(
        "set", Group.MODEL, "NAME=VALUE", "bind an input to a constant", readers.bindings, repeats=True,
        takes_table=True,
    )] = field(default_factory=dict)
    typed_batch: Annotated[Range | None, Option(
        "batch", Group.MODEL, "RANGE", f"for every open leading dimension; default: {DEFAULT_BATCH}",
        readers.size_range,
    )] = None
    sizes: Annotated[dict[str, Range], Option(
        "size", Group.MODEL, "NAME=RANGE", "the range of a size that shapes name, as in --input 'mask=[batch,past+1]'",
        readers.size_ranges, repeats=True, takes_table=True,
    )] = field(default_factory=dict)
    profiles: Annotated[tuple[TypedProfile, ...], Option(
        "profile", Group.MODEL, "NAME=RANGE,...", "one optimisation profile: ranges of sizes, the batch or inputs",
        readers.profiles, repeats=True, takes_table=True, repeats_tables=True,
    )] = ()
    weights: Annotated[Path | None, Option(
        "weights", Group.MODEL, "FILE", "for a Keras architecture in JSON; default: the one weights file beside it",
        readers.weights_path, is_path=True,
    )] = None
    imports: Annotated[tuple[Path | str, ...], Option(
        "import_", Group.MODEL, "MODULE_OR_FILE", "import your code first, for its Keras layers and functions",
        readers.modules, repeats=True, is_module=True,
    )] = ()
    allow_code: Annotated[bool, Option(
        "allow_code", Group.MODEL, "", "load Keras Lambda layers, which run code from the file",
    )] = False
    op_libraries: Annotated[tuple[Path, ...], Option(
        "op_library", Group.MODEL, "LIBRARY", "load TensorFlow custom ops from this .so file", readers.libraries,
        repeats=True, is_path=True,
    )] = ()

    renames: Annotated[dict[str, str], Option(
        "rename", Group.INTERFACE, "OLD=NEW", "rename an input or an output", readers.renames, repeats=True,
        takes_table=True,
    )] = field(default_factory=dict)
    strip_prefix: Annotated[str | None, Option(
        "strip_prefix", Group.INTERFACE, "PREFIX", "take this off every name that starts with it",
    )] = None
    nchw: Annotated[tuple[str, ...], Option(
        "nchw", Group.INTERFACE, "NAME", "put this input's or output's channels first", readers.names, repeats=True,
    )] = ()
    input_dtypes: Annotated[dict[str, str], Option(
        "input_dtype", Group.INTERFACE, "NAME=TYPE", "take this input in another type", readers.input_dtypes,
        repeats=True, takes_table=True,
    )] = field(default_factory=dict)
    padded_outputs: Annotated[dict[str, int], Option(
        "pad_output", Group.INTERFACE, "NAME=LENGTH", "give an output of varying length this one, and add NAME_count",
        readers.output_lengths, repeats=True, takes_table=True,
    )] = field(default_factory=dict)

    frames: Annotated[dict[str, FrameShape], Option(
        "frame", Group.FRAMES, "[NAME=]SHAPE", "take uint8 frames of this shape; a side may be a range", read_frames,
        repeats=True, takes_table=True,
    )] = field(default_factory=dict)
    fit: Annotated[str | None, Option(
        "fit", Group.FRAMES, "|".join(FITS), "how a frame becomes the model's size; default: stretch", one_of(FITS),
    )] = None
    bgr: Annotated[bool, Option(
        "bgr", Group.FRAMES, "", "frames are BGR, as OpenCV's are",
    )] = False
    model_bgr: Annotated[bool, Option(
        "model_bgr", Group.FRAMES, "", "the model takes BGR, as in Keras's caffe mode",
    )] = False
    mean: Annotated[tuple[float, ...], Option(
        "mean", Group.FRAMES, "A[,B,C]", "the model gets (pixel - mean) / std, in its own channel order", read_means,
        takes_list=True,
    )] = ()
    std: Annotated[tuple[float, ...], Option(
        "std", Group.FRAMES, "A[,B,C]", "see --mean; pixels run from 0 to 255", read_deviations, takes_list=True,
    )] = ()
    deepstream: Annotated[bool, Option(
        "deepstream", Group.FRAMES, "", "write nvinfer.txt, and leave to nvinfer the steps that it can do",
    )] = False

    addn: Annotated[str, Option(
        "addn", Group.GRAPH, "|".join(ADDN_MODES), "what AddN's batch of constants becomes; default: auto",
        one_of(ADDN_MODES),
    )] = "auto"
    state: Annotated[str, Option(
        "state", Group.GRAPH, "|".join(STATE_MODES), "start from the saved state, or make it inputs and outputs",
        one_of(STATE_MODES),
    )] = "saved"
    max_steps: Annotated[int | None, Option(
        "max_steps", Group.GRAPH, "N", "the most steps of a loop that grows, as a decoder's does",
        readers.step_count,
    )] = None
    target_name: Annotated[str, Option(
        "target", Group.GRAPH, "NAME", f"the TensorRT to build for: {', '.join(TARGET_NAMES)}", one_of(TARGET_NAMES),
        takes_list=True,
    )] = "auto"
    opset: Annotated[int | None, Option(
        "opset", Group.GRAPH, "N", f"the ONNX opset, {OPSETS[0]} to {OPSETS[-1]}; default: what suits the target",
        readers.opset,
    )] = None
    skip: Annotated[frozenset[str], Option(
        "skip", Group.GRAPH, "REWRITE", "leave a rewrite out", readers.pass_names, repeats=True,
    )] = frozenset()

    precision: Annotated[str, Option(
        "precision", Group.RESULT, "|".join(PRECISIONS), "default: fp32", one_of(PRECISIONS),
    )] = "fp32"
    calibration: Annotated[str, Option(
        "calibration", Group.RESULT, "|".join(CALIBRATIONS), "how INT8 finds its scales; default: whichever does best",
        one_of(CALIBRATIONS),
    )] = "auto"
    excluded_layers: Annotated[tuple[str, ...], Option(
        "exclude_layer", Group.RESULT, "NAME", "keep this layer, name scope or pattern out of INT8 or FP16",
        readers.names, repeats=True,
    )] = ()
    eval_data: Annotated[Path | None, Option(
        "eval_data", Group.RESULT, "FILE|FOLDER", "judge a lower precision on these, and not on --data",
        readers.data_path, is_path=True,
    )] = None
    until: Annotated[str, Option(
        "until", Group.RESULT, "|".join(STAGES), "the last stage; default: build", one_of(STAGES),
    )] = "build"
    write_saved_model: Annotated[bool, Option(
        "write_saved_model", Group.RESULT, "",
        "also write the rewritten graph as a SavedModel, for TF-TRT or TF Serving",
    )] = False
    validate: Annotated[bool, Option(
        "validate", Group.RESULT, "", "don't compare answers", is_on_by_default=True,
    )] = True

    data: Annotated[Path | None, Option(
        "data", Group.CHECKS, "FILE.npz",
        "feeds (NAME or in/NAME) and any expected outputs (out/NAME), or a folder of pictures", readers.data_path,
        is_path=True,
    )] = None
    pixels: Annotated[tuple[float, float] | None, Option(
        "pixels", Group.CHECKS, "BLACK..WHITE", "the range that pictures are scaled to, for an input of floats",
        readers.pixel_range,
    )] = None
    rtol: Annotated[float | None, Option(
        "rtol", Group.CHECKS, "R", "relative tolerance; default: 1e-4", readers.tolerance, is_number=True,
    )] = None
    atol: Annotated[float | None, Option(
        "atol", Group.CHECKS, "A", "absolute tolerance; default: 1e-4 of a tensor's largest value", readers.tolerance,
        is_number=True,
    )] = None
    timeout: Annotated[float, Option(
        "timeout", Group.CHECKS, "SECONDS", f"for a model with loops to run one sample; default: {DEFAULT_TIMEOUT}",
        readers.seconds, is_number=True,
    )] = DEFAULT_TIMEOUT

    workspace: Annotated[int | None, Option(
        "workspace", Group.ENGINE, "MIB", "the most scratch memory that a layer may use", readers.mebibytes,
    )] = None
    timing_cache: Annotated[Path | None, Option(
        "timing_cache", Group.ENGINE, "FILE", "read and update this cache, to build faster next time",
        readers.file_to_update, is_path=True,
    )] = None
    dla: Annotated[int | None, Option(
        "dla", Group.ENGINE, "CORE", "run on this DLA core, and on the GPU what it can't run", readers.core_number,
    )] = None
    plugins: Annotated[tuple[Path, ...], Option(
        "plugin", Group.ENGINE, "LIBRARY", "load a TensorRT plugin library", readers.absolute_paths, repeats=True,
        is_path=True,
    )] = ()
    compute_capabilities: Annotated[tuple[str, ...], Option(
        "compute_capability", Group.ENGINE, "8.6", "for TensorRT-RTX: the GPUs to build for",
        readers.compute_capabilities, repeats=True,
    )] = ()
    triton: Annotated[Path | None, Option(
        "triton", Group.ENGINE, "REPOSITORY", "also write the model into this Triton model repository", readers.path,
        is_path=True,
    )] = None

    rewrites: Annotated[tuple[UserFunction, ...], Option(
        "rewrites", Group.PYTHON_ONLY, "FUNCTION", "rewrites of your own", readers.functions,
    )] = ()
    onnx_edits: Annotated[tuple[UserFunction, ...], Option(
        "onnx_edits", Group.PYTHON_ONLY, "FUNCTION", "edits of the ONNX model", readers.functions,
    )] = ()
    metric: Annotated[UserFunction | None, Option(
        "metric", Group.PYTHON_ONLY, "FUNCTION", "a score of your own for a lower precision", readers.function,
    )] = None
    metric_drop: Annotated[float | None, Option(
        "metric_drop", Group.PYTHON_ONLY, "D", f"by how much that score may fall; default: {DEFAULT_METRIC_DROP}",
        readers.tolerance, is_number=True,
    )] = None
    # fmt: on

    # Not an option: the row that `target_name` and `opset` mean on this machine. `commands.environment` looks it up.
    target: Target = RTX

    @functools.cached_property
    def asked_profiles(self) -> list[AskedProfile]:
        of_frames = next((frame.batch for frame in self.frames.values() if frame.batch), None)
        batch = self.typed_batch or (None if BATCH in self.sizes else of_frames)
        return asked_profiles(self.typed_inputs, self.sizes, batch, self.profiles)

    @property
    def asks_for_preprocessing(self) -> bool:
        return any((self.frames, self.fit, self.bgr, self.model_bgr, self.mean, self.std, self.deepstream))

    def source_names(self, typed: str) -> list[str]:
        """Return what the source may call a tensor that the user names, before --rename and --strip-prefix."""
        names = [typed, *(old for old, new in self.renames.items() if new == typed)]
        if prefix := self.strip_prefix:
            names += [f"{prefix}{slash}{name}" for name in names for slash in ("/", "")]
        return names

    @functools.cached_property
    def inputs(self) -> dict[str, Dimensions | None]:
        """The tensors that --input and --profile name, with the ranges that cover all profiles."""
        return covering_shapes(self.typed_inputs, self.asked_profiles)

    @functools.cached_property
    def batch(self) -> Range | None:
        """The range that covers the batches of all profiles, or None if no flag gives one."""
        if not any(BATCH in profile.sizes for profile in self.asked_profiles):
            return None
        return covering([profile.sizes.get(BATCH, DEFAULT_BATCH) for profile in self.asked_profiles])

    @property
    def settings(self) -> Settings:
        return Settings(self.workspace, self.dla, list(map(str, self.plugins)), list(self.compute_capabilities))

    def reaches(self, stage: str) -> bool:
        return STAGES.index(stage) <= STAGES.index(self.until)


def _declared() -> dict[str, Option]:
    """Return each option, by the name of the field that holds its value."""
    hints = typing.get_type_hints(Options, include_extras=True)
    return {name: typing.get_args(hint)[1] for name, hint in hints.items() if typing.get_origin(hint) is Annotated}


_BY_FIELD = _declared()
OPTIONS = {option.keyword: option for option in _BY_FIELD.values()}
FLAGS = {keyword: option for keyword, option in OPTIONS.items() if option.group is not Group.PYTHON_ONLY}


def flags_in(*groups: Group) -> list[Option]:
    return [option for option in FLAGS.values() if option.group in groups]


def parse_options(**given: object) -> Options:
    """Check options that are named by their keywords. None means the default."""
    for keyword in given:
        if keyword not in OPTIONS:
            remedy = suggestion(keyword, OPTIONS) or f"The options are {listing(OPTIONS, len(OPTIONS))}."
            raise InputError(f"there is no option '{keyword}'.", remedy)
    values: dict[str, Any] = {}
    for name, option in _BY_FIELD.items():
        if given.get(option.keyword) is not None:
            values[name] = option.read(option.flag, given[option.keyword])
    options = Options(**values)
    _check_profiles(options)
    _check_frames(options)
    _check_data(options)
    _check_precision(options)
    _check_last_stage(options)
    return dataclasses.replace(options, target=TARGETS.get(options.target_name, RTX))


def _check_profiles(options: Options) -> None:
    covering_shapes(options.typed_inputs, options.asked_profiles)  # which refuses sizes and shapes that don't fit
    if len(options.profiles) > 1 and options.dla is not None:
        raise InputError("--dla: a DLA takes one shape, and so one profile.", "Drop --dla, or all but one --profile.")


def _check_data(options: Options) -> None:
    for flag, path in (("--data", options.data), ("--eval-data", options.eval_data)):
        if path and not options.validate:
            raise InputError(f"{flag} is only used for validation, which --no-validate turns off.", "Drop one of them.")
    if options.pixels and not any(path and path.is_dir() for path in (options.data, options.eval_data)):
        raise InputError("--pixels is for a folder of pictures in --data.", "Drop it.")


def _check_frames(options: Options) -> None:
    if options.fit and not (options.frames or options.deepstream):
        raise InputError("--fit is for frames of another size than the model's.", "Give their shape with --frame.")
    if options.pixels and options.asks_for_preprocessing:
        raise InputError("--pixels scales pictures, and frames are scaled by --mean and --std.", "Drop --pixels.")


def _check_precision(options: Options) -> None:
    """Refuse an option that would have no effect at this precision."""
    for_lower_precision = {
        "--eval-data": options.eval_data,
        "--exclude-layer": options.excluded_layers,
        "`metric`": options.metric,
    }
    for flag, given in for_lower_precision.items():
        if given and options.precision == "fp32":
            raise InputError(f"{flag} is for a lower precision.", "Add --precision fp16 or int8, or drop it.")
    if options.calibration != "auto" and options.precision != "int8":
        raise InputError("--calibration is for --precision int8.", "Add that, or drop it.")
    if options.metric and not (options.data or options.eval_data):
        raise InputError("`metric` needs real inputs to score.", "Give some with `eval_data`.")
    if options.metric_drop is not None and not options.metric:
        raise InputError("`metric_drop` is for a `metric`.", "Give one, or drop it.")


def _check_last_stage(options: Options) -> None:
    """Refuse an option that only a stage after `until` would use."""
    used_by_export = {
        "--triton": options.triton is not None,
        "--deepstream": options.deepstream,
        f"--precision {options.precision}": options.precision != "fp32",
        "--opset": options.opset is not None,
        "onnx_edits": bool(options.onnx_edits),
    }
    for flag, is_given in used_by_export.items():
        if is_given and not options.reaches("export"):
            cause = f"{flag} needs the export, and --until {options.until} stops before it."
            raise InputError(cause, "Drop one of them.")
    if options.write_saved_model and not options.reaches("rewrite"):
        raise InputError("--write-saved-model needs the rewrites, and --until freeze stops before them.", "Drop one.")
