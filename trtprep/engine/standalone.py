"""Run a bundle's TensorRT engine where trtprep is not installed. trtprep wrote this file; copy it and edit it freely.

    from run import Engine

    with Engine("bundle") as engine:
        outputs = engine(image=frame)

`python3 run.py` compares the engine's answers with the source model's, and times it.
It needs Python 3.6, NumPy 1.13 and TensorRT 8.2, or later ones, and pycuda or cuda-bindings.
"""

import argparse
import contextlib
import ctypes
import hashlib
import importlib
import json
import sys
import threading
import time
import weakref
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Callable, Dict, Iterator, List, Mapping, Optional, Sequence, Tuple

import numpy as np

Json = Dict[str, Any]
Arrays = Dict[str, np.ndarray]
Shapes = Mapping[str, Tuple[int, ...]]
Ranges = Mapping[str, Sequence[Tuple[int, int, int]]]  # a profile: the min, opt and max of each axis of each input

HERE = Path(__file__).absolute().parent
_LOGGERS: List[Any] = []  # TensorRT goes on using the first logger that a process gives it, so none may be freed


class EngineError(Exception):
    def __str__(self) -> str:
        return " ".join(self.args)  # what went wrong, and what to do about it


class Engine:
    """The engine in a bundle, loaded onto a GPU. By default the bundle is the folder that this file is in."""

    def __init__(self, folder: Any = HERE, device: int = 0) -> None:
        self.folder = Path(folder).expanduser()
        try:
            self.manifest = json.loads((self.folder / "manifest.json").read_bytes())
            if self.manifest["format"] != 1:
                raise ValueError("a newer trtprep wrote it")
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise EngineError(f"'{folder}' is not a bundle that this file can read ({error}).") from None
        self.inputs = [SimpleNamespace(**each) for each in self.manifest["inputs"] if not each["stored"]]
        self.outputs = [SimpleNamespace(**each) for each in self.manifest["outputs"]]
        self.saved = self.read_arrays("constants.npz")  # stored constants, and the first call's state
        self._stored = dict(self.saved)  # with the state as it is now
        self._uploaded: Dict[str, object] = {}  # the stored arrays that are on the GPU already
        self._lock = threading.RLock()
        self.gpu = gpu = Gpu(device)
        with gpu.current():
            self.context = Context(self.folder, self.manifest, gpu.stream, lambda dtype: Buffer(gpu, dtype))
        self._close = weakref.finalize(self, gpu.close, self.context)

    def __call__(self, *feeds: Mapping[str, object], **named: object) -> Arrays:
        """Take the feeds as one dict or as keywords, and return the outputs by name. State goes on to the next call."""
        given, wanted = dict(*feeds, **named), {each.name for each in self.inputs}
        if not wanted <= set(given) <= set(self.context.inputs):
            raise EngineError(f"the engine takes the inputs {sorted(wanted)}, and got {list(given)}.")
        with self._lock:
            outputs = self.run(given)
            states = [each for each in self.manifest["inputs"] if each["next"]]
            self._stored.update({each["name"]: outputs[each["next"]].copy() for each in states})
        return outputs

    def run(self, given: Mapping[str, object], profile: Optional[int] = None) -> Arrays:
        """Run once, and leave the state as it is. By default, the profile is the tightest that holds the feeds."""
        if not self._close.alive:
            raise EngineError("the engine is closed.", "Open it again.")
        context, uploaded = self.context, self._uploaded
        values = {**self._stored, **given}
        feeds = {name: context.checked(name, values[name]) for name in context.inputs}
        with self.gpu.current():
            try:
                context.set_shapes({name: feed.shape for name, feed in feeds.items()}, profile)
                self._uploaded = {}  # until all are
                for name, feed in feeds.items():
                    if uploaded.get(name) is not feed:
                        context.inputs[name].upload(feed)
                self._uploaded = {name: feed for name, feed in feeds.items() if name not in given}
                context.launch()
                outputs = {name: buffer.download() for name, buffer in context.outputs.items()}
            finally:
                self.gpu.synchronise()  # until now, all of that was only queued
        return {name: array.copy() for name, array in outputs.items()}

    def reset(self) -> None:
        """Go back to the saved state."""
        with self._lock:
            self._stored = dict(self.saved)

    def close(self) -> None:
        with self._lock:
            self._close()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def read_arrays(self, name: str) -> Arrays:
        """Return the arrays in one of the bundle's files, or none if the bundle has no such file."""
        path, digest = self.folder / name, self.manifest["files"].get(name)
        if not digest:
            return {}
        if not path.is_file() or hashlib.sha256(path.read_bytes()).hexdigest() != digest:
            raise EngineError(f"the bundle's {name} is missing or damaged.", "Copy the whole bundle again.")
        with np.load(str(path)) as file:
            return dict(file)


class Gpu:
    """One stream on one GPU, through the first CUDA library that works. Use it inside `current()`."""

    def __init__(self, device: int) -> None:
        self.device, reasons = device, []
        for library in ("cuda.bindings.runtime", "cuda.cudart", "pycuda.driver"):
            if library == "cuda.cudart" and "cuda.bindings" in sys.modules:
                continue  # that is only its name in cuda-python 11, which Python 3.8 gets
            try:
                self.api, self.is_pycuda = importlib.import_module(library), library == "pycuda.driver"
                if self.is_pycuda:
                    self.api.init()
                    self._primary_context = self.api.Device(device).retain_primary_context()
                with self.current():  # the flag 1 keeps the stream apart from the default one
                    self.queue = self.api.Stream(1) if self.is_pycuda else self.call("cudaStreamCreateWithFlags", 1)
                self.stream = int(self.queue.handle if self.is_pycuda else self.queue)
                return
            except Exception as error:  # each library has its own
                reasons.append(f"{library}: {error}".rstrip("."))
        raise EngineError(f"there is no usable GPU here ({'; '.join(reasons)}).", "It takes pycuda or cuda-bindings.")

    def call(self, name: str, *arguments: object) -> Any:
        code, *values = getattr(self.api, name)(*arguments)
        if int(code):
            raise EngineError(f"{name} failed with {code.name}.")
        return values[0] if values else None

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        with contextlib.ExitStack() as afterwards:
            if self.is_pycuda:
                self._primary_context.push()
                afterwards.callback(self._primary_context.pop)
            else:
                afterwards.callback(self.call, "cudaSetDevice", self.call("cudaGetDevice"))
                self.call("cudaSetDevice", self.device)
            yield

    def synchronise(self) -> None:
        if self.is_pycuda:
            self.queue.synchronize()
        else:
            self.call("cudaStreamSynchronize", self.queue)

    def close(self, context: "Context") -> None:
        with self.current():
            context.close()
            if not self.is_pycuda:
                self.call("cudaStreamDestroy", self.queue)
            del self.queue


class Buffer:
    """One tensor's memory on the GPU, and its twin in pinned host memory. Copies between them are only queued."""

    def __init__(self, gpu: Gpu, dtype: str) -> None:
        self.gpu, self.dtype = gpu, np.dtype(dtype)
        self.shape: Tuple[int, ...] = ()
        self.address, self._host = 0, np.empty(0, np.uint8)

    def reserve(self, size: int) -> int:
        """Return an address with room for this many bytes. TensorRT takes no null, even for an empty tensor."""
        gpu, size = self.gpu, max(size, 1)
        if size > len(self._host):
            self.release()
            if gpu.is_pycuda:
                self._block, self._host = gpu.api.mem_alloc(size), gpu.api.pagelocked_empty(size, np.uint8)
            else:
                self._block, pinned = gpu.call("cudaMalloc", size), int(gpu.call("cudaMallocHost", size))
                self._host = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(pinned))
            self.address = int(self._block)
        return self.address

    def upload(self, feed: np.ndarray) -> None:
        gpu, host = self.gpu, self._pinned()
        host[...] = feed  # this is also the cast, as from uint8 to TensorRT 8.2's int32
        if host.size and gpu.is_pycuda:
            gpu.api.memcpy_htod_async(self.address, host, gpu.queue)
        elif host.size:
            kind = gpu.api.cudaMemcpyKind.cudaMemcpyHostToDevice
            gpu.call("cudaMemcpyAsync", self.address, host.ctypes.data, host.nbytes, kind, gpu.queue)

    def download(self) -> np.ndarray:
        gpu, host = self.gpu, self._pinned()
        if host.size and gpu.is_pycuda:
            gpu.api.memcpy_dtoh_async(host, self.address, gpu.queue)
        elif host.size:
            kind = gpu.api.cudaMemcpyKind.cudaMemcpyDeviceToHost
            gpu.call("cudaMemcpyAsync", host.ctypes.data, self.address, host.nbytes, kind, gpu.queue)
        return host

    def release(self) -> None:
        if self.address and self.gpu.is_pycuda:
            self._block.free()  # pycuda frees the pinned memory with its array
        elif self.address:
            self.gpu.call("cudaFree", self.address)
            self.gpu.call("cudaFreeHost", self._host.ctypes.data)
        self.address, self._host = 0, np.empty(0, np.uint8)

    def _pinned(self) -> np.ndarray:
        return np.ndarray(self.shape, self.dtype, self._host)


class Context:
    """A loaded engine with its execution context, and every call to TensorRT. trtprep.Engine uses this class too.

    From 8.5 on, TensorRT knows a tensor by its name. 8.2 numbers them, with one run of numbers for each profile.
    """

    error: Callable[..., Exception] = EngineError
    input_error: Callable[..., Exception] = EngineError

    def __init__(self, folder: Path, manifest: Json, stream: int, new_buffer: Callable[[str], Any]) -> None:
        self._manifest, self._stream = manifest, stream
        self._log: List[str] = []  # TensorRT's errors
        self._load(folder)
        self._by_name = hasattr(self._engine, "num_io_tensors")
        self._list_tensors(new_buffer)
        others = sorted({each["name"] for each in manifest["inputs"] + manifest["outputs"]} ^ set(self._names))
        if others:
            raise self.input_error(f"model.engine is not this bundle's: they differ in {others}.", "Build it again.")
        self._context = self._new_context()
        self._require(self._context is not None, "make room for the engine")
        self._profile: Optional[int] = 0  # that the context is set to
        self._prepared: Optional[tuple] = None  # the arguments of the last `set_shapes`
        self._allocators: Dict[str, Any] = {}  # of the outputs whose length depends on the data

    def checked(self, name: str, feed: object) -> np.ndarray:
        """Any real number may be rounded to a float. An integer or bool input must get the very same values."""
        array, dtype = np.asarray(feed), self.inputs[name].dtype
        if array.dtype.kind in "biuf":
            with np.errstate(invalid="ignore"):
                if dtype.kind == "f" or np.can_cast(array.dtype, dtype) or np.array_equal(array, array.astype(dtype)):
                    return array
        raise self.input_error(f"the {array.dtype} values for '{name}' don't fit its type, {dtype}.", f"Feed {dtype}.")

    def set_shapes(self, shapes: Shapes, profile: Optional[int] = None) -> None:
        """Give TensorRT the profile, shapes and addresses, unless it has them. No `profile` means the tightest."""
        self._log.clear()
        if (shapes, profile) == self._prepared:
            return
        fitting = [number for number, ranges in enumerate(self.ranges) if holds(ranges, shapes)]
        if not fitting or not ties_hold(self._manifest["inputs"], shapes):
            raise self._shapes_error(shapes, fits_a_profile=bool(fitting))
        tightest = min(fitting, key=lambda number: looseness(self.ranges[number], shapes))
        self._prepared = None  # until the context has taken them all
        self._set_profile(tightest if profile is None else profile)
        self._set_inputs(shapes)
        self._set_outputs(shapes)
        self._prepared = shapes, profile

    def launch(self) -> None:
        self._require(self._enqueue(), "run the engine")

    def close(self) -> None:
        del self._context, self._engine, self._runtime  # TensorRT needs this order
        for buffer in (*self.inputs.values(), *self.outputs.values()):
            buffer.release()

    def _load(self, folder: Path) -> None:
        path, manifest = folder / "model.engine", self._manifest
        if not path.is_file():
            raise self.input_error(f"'{folder}' has no model.engine yet.", "Run `trtprep build`, or build.sh.")
        content = path.read_bytes()
        if manifest.get("built") and hashlib.sha256(content).hexdigest() == manifest["files"].get(path.name):
            library, self._settings = manifest["built"]["library"], manifest["built"]["settings"]
        else:  # build.sh made it
            library = "tensorrt_rtx" if manifest["target"] == "rtx" else "tensorrt"
            self._settings = manifest.get("settings", {})
        try:
            self._trt = trt = importlib.import_module(library)
            for plugin in self._settings.get("plugins", []):
                ctypes.CDLL(plugin, ctypes.RTLD_GLOBAL)
        except (ImportError, OSError) as error:
            cause = f"what the engine was built with can't be loaded here ({error})."
            raise self.error(cause, "Install it, or run `trtprep build` or build.sh on this machine.") from None
        logger = new_logger(trt, self._log)
        trt.init_libnvinfer_plugins(logger, "")
        self._runtime = trt.Runtime(logger)
        if self._settings.get("dla") is not None:
            self._runtime.DLA_core = self._settings["dla"]
        self._engine = self._deserialise(content)
        if self._engine is None:
            raise self.error(
                f"TensorRT {trt.__version__} can't load '{path}': {self._reason()}.",
                "An engine is tied to its GPU and TensorRT version. Run `trtprep build` or build.sh on this machine.",
            )

    def _deserialise(self, content: bytes) -> Any:
        return self._runtime.deserialize_cuda_engine(content)

    def _new_context(self) -> Any:
        return self._engine.create_execution_context()

    def _list_tensors(self, new_buffer: Callable[[str], Any]) -> None:
        """Make a buffer for each tensor, and read the inputs' ranges in each profile."""
        engine, profiles = self._engine, range(self._engine.num_optimization_profiles)
        self._names: List[str] = []
        self.inputs: Dict[str, Any] = {}
        self.outputs: Dict[str, Any] = {}
        self.ranges: List[Dict[str, Any]] = [{} for _ in profiles]
        for index in range(engine.num_io_tensors if self._by_name else engine.num_bindings // len(profiles)):
            if self._by_name:
                name = engine.get_tensor_name(index)
                dtype, shape = engine.get_tensor_dtype(name).name, tuple(engine.get_tensor_shape(name))
                is_input = engine.get_tensor_mode(name) == self._trt.TensorIOMode.INPUT
            else:
                name, is_input = engine.get_binding_name(index), engine.binding_is_input(index)
                dtype, shape = engine.get_binding_dtype(index).name, tuple(engine.get_binding_shape(index))
            self._names.append(name)
            buffers = self.inputs if is_input else self.outputs
            buffers[name] = new_buffer({"FLOAT": "float32", "HALF": "float16"}.get(dtype, dtype.lower()))
            for number in profiles if is_input else ():
                if -1 not in shape:
                    corners = [shape] * 3
                elif self._by_name:
                    corners = engine.get_tensor_profile_shape(name, number)
                else:
                    corners = engine.get_profile_shape(number, index)
                self.ranges[number][name] = list(zip(*map(tuple, corners)))

    def _set_profile(self, number: int) -> None:
        if number != self._profile:
            self._profile = None  # until it has switched
            with contextlib.suppress(RuntimeError):  # how the bindings report a failure
                if self._context.set_optimization_profile_async(number, self._stream):
                    self._profile = number
            self._require(self._profile == number, f"switch to profile {number}")
        self._indices = {name: number * len(self._names) + index for index, name in enumerate(self._names)}

    def _set_inputs(self, shapes: Shapes) -> None:
        for name, buffer in self.inputs.items():
            buffer.shape, index, what = shapes[name], self._indices[name], f"take the shape of '{name}'"
            # Room for the largest shape of any profile, so that the address never changes and stored values stay.
            self._bind(name, buffer, max(np.prod([most for _, _, most in ranges[name]]) for ranges in self.ranges))
            if self._by_name:
                self._require(self._context.set_input_shape(name, buffer.shape), what)
            elif -1 in tuple(self._engine.get_binding_shape(index)):
                self._require(self._context.set_binding_shape(index, buffer.shape), what)

    def _set_outputs(self, shapes: Shapes) -> None:
        context, found = self._context, {}
        with contextlib.suppress(RuntimeError, ValueError):  # how the bindings report sizes that contradict each other
            if not self._by_name:
                found = {name: tuple(context.get_binding_shape(self._indices[name])) for name in self.outputs}
            elif not context.infer_shapes():
                found = {name: tuple(context.get_tensor_shape(name)) for name in self.outputs}
        if self._log or not found:
            cause = f"the inputs don't fit each other ({described(shapes)}): {self._reason()}."
            raise self.input_error(cause, "Check their sizes.")
        for name, buffer in self.outputs.items():
            if -1 not in found[name]:
                buffer.shape = found[name]
                self._bind(name, buffer, np.prod(buffer.shape))
            else:  # its length depends on the data
                self._require(self._by_name, f"tell the shape of '{name}'")
                allocator = self._allocators.setdefault(name, new_allocator(self._trt, buffer))
                self._require(context.set_output_allocator(name, allocator), f"allocate '{name}'")

    def _bind(self, name: str, buffer: Any, count: Any) -> None:
        address = buffer.reserve(int(count) * buffer.dtype.itemsize)
        if self._by_name:
            self._require(self._context.set_tensor_address(name, address), f"take the address of '{name}'")

    def _enqueue(self) -> bool:
        if self._by_name:
            return bool(self._context.execute_async_v3(self._stream))
        addresses = [0] * self._engine.num_bindings
        for name, buffer in {**self.inputs, **self.outputs}.items():
            addresses[self._indices[name]] = buffer.address
        return bool(self._context.execute_async_v2(addresses, self._stream))

    def _shapes_error(self, shapes: Shapes, fits_a_profile: bool) -> Exception:
        if fits_a_profile:
            return self.input_error(f"the inputs don't fit each other ({described(shapes)}).", "Check their sizes.")
        taken = " or ".join(f"({described(ranges)})" for ranges in self.ranges)
        return self.input_error(f"the engine takes {taken}, and got ({described(shapes)}).", "Mind the batch axis.")

    def _require(self, done: bool, what: str) -> None:
        if not done:
            raise self.error(f"TensorRT could not {what}: {self._reason()}.")

    def _reason(self) -> str:
        return self._log[0].strip().partition("\n")[0].rstrip(".") if self._log else "it gives no reason"


def new_logger(trt: Any, errors: List[str]) -> Any:
    class Logger(trt.ILogger):
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                errors.append(message)

    _LOGGERS.append(Logger())
    return _LOGGERS[-1]


def new_allocator(trt: Any, buffer: Any) -> Any:
    class Allocator(trt.IOutputAllocator):
        def reallocate_output(self, name: str, memory: object, size: int, *alignment_and_stream: object) -> int:
            return buffer.reserve(size)

        reallocate_output_async = reallocate_output

        def notify_shape(self, name: str, shape: Any) -> None:
            buffer.shape = tuple(shape)

    return Allocator()


def holds(profile: Ranges, shapes: Shapes) -> bool:
    return all(
        len(shapes[name]) == len(ranges) and all(each[0] <= size <= each[2] for size, each in zip(shapes[name], ranges))
        for name, ranges in profile.items()
    )


def looseness(profile: Ranges, shapes: Shapes) -> Tuple[float, int]:
    """Return how many shapes the profile holds, and how far these are from those that it was tuned for."""
    axes = [(size, *each) for name, ranges in profile.items() for size, each in zip(shapes[name], ranges)]
    count = np.prod([most - least + 1 for _, least, _, most in axes], dtype=float)  # int64 could overflow
    return count, sum(abs(size - tuned) for size, _, tuned, _ in axes)


def ties_hold(inputs: List[Json], shapes: Shapes) -> bool:
    """Do the axes agree on each size that they share? TensorRT would broadcast a 1, and give wrong answers."""
    axes = [
        (size, [tie for tie in tensor.get("ties", []) if tie["axis"] == axis])
        for tensor in inputs
        for axis, size in enumerate(shapes[tensor["name"]])
    ]
    known: Dict[str, int] = {}
    for size, terms in sorted(axes, key=lambda axis: len(axis[1])) * 3:  # two rounds to solve sums, and one to check
        rest = size - sum(known.get(term["size"], 0) + term["offset"] for term in terms)
        unknown = [term["size"] for term in terms if term["size"] not in known]
        if len(set(unknown)) == 1:
            known[unknown[0]] = rest // len(unknown)
        elif terms and not unknown and rest:
            return False
    return True


def described(shapes: Mapping[str, Sequence[Any]]) -> str:
    """Return shapes, or a profile's ranges, as in: 'image' is 1..8x224x224x3."""

    def text(size: Any) -> str:
        return str(size) if isinstance(size, int) else "..".join(map(str, sorted({size[0], size[2]})))

    return ", ".join(f"{name!a} is {'x'.join(map(text, shape)) or 'scalar'}" for name, shape in shapes.items())


# Only the command needs the rest. tolerances.npz holds the rules of `trtprep verify`, worked out for the golden data.


def errors_of(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    """Return each element's error. Equal infinities, and two NaNs, have none. Any other NaN is infinitely off."""
    wide = np.float64 if want.dtype.kind == "f" else np.longdouble  # float64 would merge large neighbours in int64
    got, want = got.astype(wide), want.astype(wide)
    with np.errstate(invalid="ignore"):
        error = np.where((got == want) | (np.isnan(got) & np.isnan(want)), 0, np.abs(got - want))
    return np.where(np.isnan(error), np.inf, error).astype(float)


def judge(got: np.ndarray, want: np.ndarray, allowed: np.ndarray, parts: np.ndarray, rule: Json) -> Tuple[str, str]:
    """Return the status of one output, and why. `parts` numbers the parts of it that differ in magnitude."""
    if got.shape != want.shape:
        return "failed", f"has shape {got.shape}, where the source has {want.shape}"
    error, finite = errors_of(got, want), np.isfinite(want)
    if np.isinf(error).any():
        return "failed", "is NaN or infinite in other places than the source"
    if not finite.any():
        return "unverified", "it has no finite value on the golden sample, so agreement proves little"
    error, allowed, detail = error[finite], allowed[finite].astype(float), f"max error {error.max():.2g}"
    if rule["name"] == "noise":  # INT8: the root mean square error of the worst part, as a share of that part's own
        off, whole = (np.sqrt(np.bincount(parts[finite], each.astype(float) ** 2)) for each in (error, want[finite]))
        used = (off / np.maximum(whole, 1e-6)).max() / rule["most"]
    elif rule["name"] == "changes":  # integers in FP16 or INT8: the share that differ
        used = (error > 0).mean() / rule["most"]
    else:
        used = (error / np.maximum(allowed, 1e-200)).max()
    if used <= 1 or (error.max() <= rule.get("known_error", 0) and used <= rule["known_share"]):  # as at conversion
        return "passed", detail
    if rule["name"] == "each" and error[error > allowed].max() <= rule.get("rounding", 0):
        return "unverified", f"{detail}, which may be the rounding of larger values"
    return "failed", f"{detail}, which is more than is allowed"


def match_detections(got: Arrays, want: Arrays, allowed: Arrays, rule: Json) -> Tuple[str, str]:
    """Pair the detections in any order. Each is a row of the outputs that `rows` names, which start with the scores."""
    names, is_fp32 = rule["rows"], rule["is_fp32"]
    lead = want[names[0]].shape[:-1] + got[names[0]].shape[-1:]  # the images, and as many rows as were found
    for name in names + rule["counts"]:
        shape = lead + want[name].shape[len(lead) :] if name in names else want[name].shape
        if got[name].shape != shape or np.isfinite(want[name]).all() > np.isfinite(got[name]).all():
            return "failed", f"{name!a} has another shape than the source's, or is NaN or infinite"

    def rows(arrays: Arrays, image: tuple) -> List[np.ndarray]:
        return [np.hstack([np.ravel(part) for part in row]) for row in zip(*(arrays[name][image] for name in names))]

    wanted_count = found_count = common = 0
    for image in np.ndindex(*lead[:-1]):  # in FP16 and INT8, a row whose score is 0 is padding
        spare = [row for row in rows(got, image) if is_fp32 or row[0]]
        wanted = [(row, limit) for row, limit in zip(rows(want, image), rows(allowed, image)) if is_fp32 or row[0]]
        wanted_count, found_count = wanted_count + len(wanted), found_count + len(spare)
        for row, limit in wanted:
            near = (at for at, other in enumerate(spare) if abs(other[0] - row[0]) <= limit[0])
            alike = next((at for at in near if (errors_of(spare[at], row) <= limit).all()), None)
            last_score = wanted[-1][0][0]
            if alike is not None:
                del spare[alike]
                common += 1
            elif is_fp32 and (last_score <= 0 or row[0] - last_score > limit[0]):
                return "failed", "a detection is lost that does not tie with the last of a full list"
        if is_fp32 and len(spare) > rule["limit"]:
            return "failed", f"{len(spare)} detections of one image are not the source's"
    total = max(wanted_count, found_count)
    if any((errors_of(got[name], want[name]) > allowed[name] + total - common).any() for name in rule["counts"]):
        return "failed", "the counts are further off than the lists are"
    is_enough = is_fp32 or common >= max(1, rule["limit"] * total)
    status = "passed" if common == total else "unverified" if is_enough else "failed"
    return status, f"{common} of {total} are the source's, matched in any order"


def compare(got: Arrays, want: Arrays, tolerances: Arrays) -> Dict[str, Tuple[str, str]]:
    """Return the status of each output for one golden sample, and why."""
    rules = json.loads(str(tolerances["rules"]))
    allowed, parts, lists = under("allowed/", tolerances), under("parts/", tolerances), rules["detections"]
    verdicts = dict.fromkeys(rules["unknown"], ("not checked", "the golden data does not hold it"))
    for name, rule in rules["outputs"].items():
        verdicts[name] = judge(got[name], want[name], allowed[name], parts[name], rule)
    if lists:  # in FP32 the scores are in place even if they tie, but their boxes and classes may not be
        moved = [n for n in lists["rows"][1:] if verdicts[n][0] == "failed"] if lists["is_fp32"] else ["detections"]
        verdicts.update({name: match_detections(got, want, allowed, lists) for name in moved})
    return verdicts


def under(prefix: str, arrays: Arrays) -> Arrays:
    return {key[len(prefix) :]: array for key, array in arrays.items() if key.startswith(prefix)}


def with_batch(array: np.ndarray, least: int, most: int) -> np.ndarray:
    """Cut or repeat the rows, to the nearest number of them in this range."""
    return array[np.arange(np.clip(len(array), least, most)) % len(array)] if array.ndim and len(array) else array


def timed(work: Callable[[], object], gpu: Gpu, runs: int, warm_up: float) -> str:
    def once() -> float:
        start = time.perf_counter()
        work()
        gpu.synchronise()  # the GPU is asynchronous, so the clock stops only when it is done
        return 1000 * (time.perf_counter() - start)

    once()  # the first run loads the kernels
    end = time.perf_counter() + warm_up
    while time.perf_counter() < end:
        once()
    return "median {:.3f} ms, p99 {:.3f} ms".format(*np.percentile([once() for _ in range(runs)], [50, 99]))


def check_and_time(engine: Engine, runs: int, warm_up: float) -> List[str]:
    """In each profile, run the golden samples that it holds, and time its tuned shapes. Return each check's status."""
    golden, tolerances = engine.read_arrays("golden.npz"), engine.read_arrays("tolerances.npz")
    numbers = sorted({int(key.partition("/")[0]) for key in tolerances})
    statuses: List[str] = []
    for profile, ranges in enumerate(engine.context.ranges):
        checks, values = [], {**engine.saved, **under("in/", golden)}
        for number in numbers:
            sample = under(f"profile{number}/", golden) if number else golden
            arrays = [{**engine.saved, **under("in/", sample)}, under("out/", sample), under(f"{number}/", tolerances)]
            if engine.manifest.get("is_batched"):  # the engine may have been built for other batches, as for a DLA
                least, _, most = next(iter(ranges.values()))[0]
                arrays = [{key: with_batch(array, least, most) for key, array in each.items()} for each in arrays]
            feeds, want, limits = arrays
            if holds(ranges, {name: feed.shape for name, feed in feeds.items()}):
                found = compare(engine.run(feeds, profile), want, limits)
                where = f" (sample {number} in profile {profile})" if len(numbers) > 1 or profile else ""
                checks += [(status, f"{name!a}{where}: {detail}") for name, (status, detail) in found.items()]
                values = feeds
        for status, text in checks or [("not checked", f"profile {profile}: it holds no golden sample")]:
            print(f"{status:11} {text}")
            statuses.append(status)
        if runs and "failed" not in statuses:
            tuned = {name: tuple(size for _, size, _ in each) for name, each in ranges.items()}
            constants = {each["name"] for each in engine.manifest["inputs"] if each["stored"] and not each["next"]}
            feeds = {name: np.resize(values.get(name, 0), tuned[name]) for name in set(tuned) - constants}
            print(f"timed       {described(tuned)}")
            with engine.gpu.current():
                print("  whole call:  ", timed(partial(engine.run, feeds, profile), engine.gpu, runs, warm_up))
                print("  engine alone:", timed(engine.context.launch, engine.gpu, runs, warm_up))
    return statuses


def main(arguments: Optional[Sequence[str]] = None) -> Optional[str]:
    """Return the error to exit with, if there is one."""
    parser = argparse.ArgumentParser(description="Check the engine's answers on the golden data, and time it.")
    parser.add_argument("folder", nargs="?", default=HERE, help="the bundle. Default: the folder of this file")
    parser.add_argument("--runs", type=int, default=100, help="how many to time; 0 only checks. Default: 100")
    parser.add_argument("--warm-up", type=float, default=1, metavar="SECONDS", help="before each timing. Default: 1")
    asked = parser.parse_args(arguments)
    if asked.runs < 0 or not 0 <= asked.warm_up < 3600:
        parser.error("--runs must be 0 or more, and --warm-up a number of seconds")
    try:
        with Engine(asked.folder) as engine:
            statuses = check_and_time(engine, asked.runs, asked.warm_up)
    except EngineError as error:
        return f"error: {error}"
    if "failed" in statuses:
        return "error: the engine gives other answers than the source. Try --precision fp32 if it has less."
    if set(statuses) == {"not checked"}:
        return "error: no answer was checked. Convert the model again for these shapes, and without --no-validate."
    return None


if __name__ == "__main__":
    sys.exit(main())
