"""Work out what a path holds. This runs before TensorFlow is imported, so that a slip is reported at once."""

from __future__ import annotations

import glob
import re
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from typing import Literal

from trtprep.errors import InputError, listing, suggestion
from trtprep.sources.archives import Unpacked, is_archive

FORMATS = "a frozen graph, a SavedModel, a TF1 checkpoint, a Keras file or a TFLite file"
_SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
_CHECKPOINT_PART = re.compile(r"\.(meta|index|data-\d{5}-of-\d{5})$")
_MODEL_SUFFIXES = (".pb", ".pbtxt", ".h5", ".hdf5", ".keras", ".meta", ".tflite")
# The most telling first.
_SUFFIXES_BY_FORM = ((".pb",), (".keras",), (".h5", ".hdf5"), (".meta",), (".tflite",), (".pbtxt",))
_HUGGING_FACE_WEIGHTS = ("tf_model.h5", "model.safetensors", "pytorch_model.bin")
_OTHER_FRAMEWORKS_SUFFIXES = (".onnx", ".engine", ".plan", ".pt", ".pth")
_KERAS_SIGNATURES = (b"\x89HDF", b"PK")  # the first bytes of an HDF5 file and of a zip archive
_TFLITE_IDENTIFIER = b"TFL3"  # after the first four bytes
# An opening brace and a quote, after any byte order mark. UTF-16 has a zero beside each of them,
# and json.dump(model.to_json()) puts it all in a string.
_JSON_OBJECT = rb'(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]*("\0?)?\{[\s\0]*["\\]'
# A pattern for a file's first bytes: what such a file is, and the remedy.
_NOT_MODELS = {
    rb"version https://git-lfs": ("is a Git LFS pointer, not the model", "Run `git lfs pull` in its repository."),
    rb"(?i)\s*<(!doctype|html|\?xml)": ("is a web page, not a model", "Download the raw file, not its page."),
    rb"\x1f\x8b": ("is compressed with gzip, and is no tar archive", "Unpack it, and name the model inside."),
}


@dataclass(frozen=True)
class Location:
    """Where a model's files are. `kind` is a guess from names and first bytes: a protobuf's contents overrule it."""

    kind: Literal["graph", "saved_model", "checkpoint", "keras", "tflite"]
    file: Path  # holds the graph
    weights: Path | None = None  # a checkpoint's prefix
    unpacked: Unpacked | None = None  # the archive that these files are in
    notice: str = ""  # which of several models was taken


def locate(path: Path) -> Location:
    path = path.expanduser()
    try:
        if path.is_dir():
            return _in_folder(path)
        if path.is_file():
            return _in_archive(path, None) if is_archive(path) else _from_file(path)
        if archive := next((each for each in path.parents if each.is_file() and is_archive(each)), None):
            return _in_archive(archive, path.relative_to(archive))
        if Path(f"{path}.index").exists() or Path(f"{path}.meta").exists():
            return _checkpoint(path)
        if path.exists():
            raise InputError(f"'{path}' is not a regular file.", "Save the model to a file, and give its path.")
        neighbours = [other.name for other in path.parent.iterdir()] if path.parent.is_dir() else []
    except OSError as error:
        raise InputError(f"can't read '{path}': {error.strerror}.", "Check the path and its permissions.") from None
    raise InputError(f"'{path}' does not exist.", suggestion(path.name, neighbours) or f"Give the path of {FORMATS}.")


def check_contents(path: Path) -> bytes:
    """Refuse what is often downloaded in place of a model. Return the file's first bytes."""
    with path.open("rb") as file:
        head = file.read(64)
    if not head:
        raise InputError(f"'{path}' is empty.", "Download or save the model again.")
    for pattern, (what, remedy) in _NOT_MODELS.items():
        if re.match(pattern, head):
            raise InputError(f"'{path}' {what}.", remedy)
    return head


def _from_file(path: Path) -> Location:
    head = check_contents(path)
    if head[4:8] == _TFLITE_IDENTIFIER:
        return Location("tflite", path)
    if path.suffix.lower() == ".tflite":
        raise InputError(f"'{path}' does not start as a TFLite file does.", "Download or convert it again.")
    if head.startswith(_KERAS_SIGNATURES) or re.match(_JSON_OBJECT, head):
        return Location("keras", path)
    if path.name in _SAVED_MODEL_FILES:
        return Location("saved_model", path, path.parent / "variables" / "variables")
    if _CHECKPOINT_PART.search(path.name):
        return _checkpoint(path.with_name(_CHECKPOINT_PART.sub("", path.name)))
    if head.startswith(b"model_checkpoint_path"):
        return _checkpoint(_latest_prefix(path))
    if path.suffix.lower() in _OTHER_FRAMEWORKS_SUFFIXES:
        raise InputError(f"'{path}' is not a TensorFlow model.", f"Give {FORMATS}.")
    return Location("graph", path)


def _in_archive(archive: Path, inner: Path | None) -> Location:
    """Return the model at the path `inner` in the archive, or else the likeliest one."""
    unpacked = Unpacked(archive)
    try:
        found = locate(unpacked.folder / inner) if inner else _likeliest(unpacked.folder)
    except InputError as error:
        cause, remedy = (each.replace(str(unpacked.folder), str(archive)) for each in (error.cause, error.remedy))
        raise InputError(cause, remedy) from None
    notice = found.notice.replace(str(unpacked.folder), str(archive))
    return replace(found, unpacked=found.unpacked or unpacked, notice=notice)


def _likeliest(folder: Path) -> Location:
    """Model zoos pack one model in several forms. Take the form that says most about its inputs and outputs."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    saved = {path.parent for path in files if path.name in _SAVED_MODEL_FILES}
    others = [path for path in files if saved.isdisjoint(path.parents)]
    by_form = [
        sorted({each.parent if each.name.isdecimal() else each for each in saved}),
        *([path for path in others if path.suffix.lower() in suffixes] for suffixes in _SUFFIXES_BY_FORM),
    ]
    best = next(filter(None, by_form), None)
    if not best:
        names = listing(str(path.relative_to(folder)) for path in files) or "nothing"
        raise InputError(
            f"the archive '{folder}' holds no model, but {names}.", f"Unpack it if it does, or give {FORMATS}."
        )
    if len(best) > 1:
        raise InputError(f"the archive '{folder}' holds several models.", f"Name one: {listing(map(str, best))}.")
    found = _in_folder(best[0]) if best[0].is_dir() else _from_file(_with_its_architecture(best[0]))
    if rest := [str(path) for form in by_form for path in form if form is not best and path.suffix != ".pbtxt"]:
        return replace(found, notice=f"'{best[0]}' is converted. To take another, name it: {listing(rest, 3)}.")
    return found


def _with_its_architecture(path: Path) -> Path:
    """Return the Keras architecture in JSON that lies beside a file of weights, or else the file itself."""
    beside = path.parent.glob("*.json") if path.suffix.lower() in (".h5", ".hdf5") else ()
    architectures = [each for each in beside if b'"class_name"' in each.read_bytes()]
    return architectures[0] if len(architectures) == 1 else path


def _saved_model_in(folder: Path) -> Path | None:
    """TF Serving keeps numbered versions side by side, and serves the highest."""
    versions = [path for path in folder.iterdir() if path.name.isdecimal()] if folder.is_dir() else []
    versions.sort(key=lambda path: int(path.name), reverse=True)
    files = (each / name for each in (folder, *versions) for name in _SAVED_MODEL_FILES)
    return next((file for file in files if file.is_file()), None)


def _in_folder(folder: Path) -> Location:
    if file := _saved_model_in(folder):
        return _from_file(file)
    if (folder / "checkpoint").is_file():
        return _checkpoint(_latest_prefix(folder / "checkpoint"))
    indexes = list(folder.glob("*.index"))
    if len(indexes) == 1:
        return _checkpoint(indexes[0].with_suffix(""))
    if file := _saved_model_in(folder / "saved_model"):  # as Hugging Face and the Object Detection API write it
        return _from_file(file)
    if (folder / "config.json").is_file() and any((folder / name).is_file() for name in _HUGGING_FACE_WEIGHTS):
        raise InputError(
            f"the Hugging Face folder '{folder}' holds weights, but no graph.",
            "With transformers 4, write one: TFAutoModel.from_pretrained(DIR).save_pretrained(DIR, saved_model=True), "
            "or the same with the TFAutoModelFor... class of its task.",
        )
    near = [*folder.iterdir(), *folder.glob("*/saved_model.pb")]
    models = sorted(str(path) for path in near if path.suffix.lower() in _MODEL_SUFFIXES)
    raise InputError(
        f"the folder '{folder}' is not a SavedModel or a single checkpoint.",
        f"Name one of the models in it: {listing(models)}." if models else f"Give the path of {FORMATS}.",
    )


def _latest_prefix(state_file: Path) -> Path:
    """Return the prefix that a training run's file `checkpoint` names as its latest."""
    text = state_file.read_text("utf-8-sig", errors="surrogateescape")
    found = re.search(r'^model_checkpoint_path:\s*"(.+)"', text, re.MULTILINE)
    if not found:
        raise InputError(f"'{state_file}' names no checkpoint.", "Give the path of the checkpoint's .meta file.")
    # The stored path is often the training machine's, in its notation. Only the last part holds here.
    return state_file.parent / PureWindowsPath(found[1]).name


def _checkpoint(prefix: Path) -> Location:
    meta = Path(f"{prefix}.meta")
    if not meta.is_file():
        # Training often writes the graph once, and numbered weights many times.
        stem = glob.escape(re.sub(r"-\d+$", "", prefix.name))
        others = sorted(prefix.parent.glob(f"{stem}*.meta"))
        if len(others) != 1:
            raise InputError(
                f"the checkpoint '{prefix}' has no graph: '{meta.name}' is missing.",
                "Copy its .meta file too. A TF2 checkpoint holds only weights: load it into its model, "
                "and save that as a SavedModel or a Keras file.",
            )
        meta = others[0]
    check_contents(meta)
    return Location("checkpoint", meta, prefix)
