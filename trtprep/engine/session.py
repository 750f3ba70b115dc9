"""Run one engine: check the feeds, set the profile, shapes and addresses, launch, and fetch."""

from __future__ import annotations

import ctypes
import importlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trtprep.engine.buffers import Buffer, allocator_for
from trtprep.engine.cuda import Cuda, Gpu
from trtprep.engine.feeds import Feed, checked_feed
from trtprep.engine.gpu_arrays import GpuArray, Pool
from trtprep.engine.gpu_feeds import GpuFeed, wait_for_writers
from trtprep.engine.launchers import Launcher, graph_launcher
from trtprep.engine.profiles import Shapes, choose_profile
from trtprep.engine.rtx_gpus import why_not_loaded
from trtprep.engine.runtime_cache import RuntimeCache
from trtprep.engine.trt_api import TrtModule, TrtObject, rtx_capabilities
from trtprep.errors import ConversionError, InputError, first_line
from trtprep.options.build_settings import Settings
from trtprep.options.named_sizes import NamedSizes
from trtprep.options.profile import Profile
from trtprep.options.shapes import Range, format_shape

_DTYPES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "INT8": "int8",
    "UINT8": "uint8",
    "INT32": "int32",
    "INT64": "int64",
    "BOOL": "bool",
}

# TensorRT goes on using the first logger that a process gives it, so none may be freed.
_LOGGERS: list[TrtObject] = []

# The memory of about this many calls' GPU arrays is kept for later calls, once nothing refers to them.
_SPARE_CALLS = 4


@dataclass(frozen=True)
class RunOptions:
    """How an engine is run.

    For each new shape of an open input, TensorRT-RTX compiles kernels in the background, and runs slower ones until
    those are ready. With `waits_for_kernels` it compiles them before the first run instead.
    """

    waits_for_kernels: bool = False
    cuda_graph: bool = False


class Session:
    """A loaded engine, with its execution context and buffers. Every method is called inside `gpu.current()`.

    One run is `prepare`, `upload`, `launch`, then `download` or `copy_outputs`, and last `finish`.
    """

    def __init__(
        self, path: Path, library: str, gpu: Cuda, settings: Settings, ties: NamedSizes, options: RunOptions
    ) -> None:
        self.gpu = gpu
        self._ties = ties
        self.errors: list[str] = []  # what TensorRT has logged
        self._trt = trt = _load(library, settings.plugins)
        self._logger = _logger(trt, self.errors)
        trt.init_libnvinfer_plugins(self._logger, "")
        self._runtime = trt.Runtime(self._logger)
        if settings.dla is not None:
            self._runtime.DLA_core = settings.dla
        content = path.read_bytes()
        self._engine = engine = self._runtime.deserialize_cuda_engine(content)
        if engine is None:
            raise self._load_error(path, settings)
        self._config: TrtObject | None = None
        self._cache: RuntimeCache | None = None
        if hasattr(trt, "IRuntimeCache"):
            self._configure_rtx(path.parent, content, options)
        self.launcher = graph_launcher(gpu, trt, self._config) if options.cuda_graph else Launcher(gpu)
        if self._config is None:
            self._context = engine.create_execution_context()
        else:  # this compiles the kernels that the cache lacks
            self._context = engine.create_execution_context(self._config)
        self._require(self._context is not None, "make room for the engine")
        if self._cache:
            self._cache.save()  # now too, since a server may be killed and never close
        self.inputs: dict[str, Buffer] = {}
        self.outputs: dict[str, Buffer] = {}
        self._allocators: dict[str, TrtObject] = {}
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            buffer = Buffer(gpu, _DTYPES[engine.get_tensor_dtype(name).name])
            if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT:
                self.inputs[name] = buffer
            else:
                self.outputs[name] = buffer
        self.profiles = [  # as the engine has them, with the inputs of fixed shape too
            Profile({name: _input_ranges(engine, name, number) for name in self.inputs})
            for number in range(engine.num_optimization_profiles)
        ]
        self._profile: int | None = 0  # that the context is set to. An engine's first context starts with 0
        self.pool = Pool(gpu, most_spares=_SPARE_CALLS * engine.num_io_tensors)
        self._prepared: tuple[Shapes, int | None] | None = None  # the shapes, and the profile if one was named
        self._feeds: dict[str, Feed] = {}  # what `upload` copies
        self._stored_feeds: dict[str, object] = {}  # the stored values among those
        self._resident: dict[str, object] = {}  # the stored value that each input's buffer holds

    @property
    def has_gpu_feeds(self) -> bool:
        """Is one of the prepared feeds, other than the stored ones, on the GPU?"""
        return any(isinstance(feed, GpuFeed) for name, feed in self._feeds.items() if name not in self._stored_feeds)

    def prepare(self, given: Mapping[str, object], stored: Mapping[str, object], profile: int | None = None) -> None:
        """Check the feeds, put those on the host into pinned memory, and tell TensorRT every shape and address.

        `stored` feeds the inputs that are not given. Nobody writes into its arrays, so each is copied only once.
        `profile` is the number of the one to run in. By default that is the tightest that holds the feeds.
        """
        self._stored_feeds = {name: stored[name] for name in self.inputs if name not in given}
        self._resident = {name: held for name, held in self._resident.items() if self._stored_feeds.get(name) is held}
        values = {**stored, **given}
        self._feeds = {
            name: checked_feed(name, values[name], buffer.dtype, self.gpu)
            for name, buffer in self.inputs.items()
            if name not in self._resident
        }
        self.errors.clear()
        shapes = {name: buffer.shape for name, buffer in self.inputs.items()}
        shapes |= {name: feed.shape for name, feed in self._feeds.items()}
        if (shapes, profile) != self._prepared:  # otherwise the context is left alone, as a CUDA graph needs
            tightest = choose_profile(self.profiles, self._ties, shapes)
            self._prepared = None  # until the context has taken them all
            self.launcher.forget()
            self._set_profile(tightest if profile is None else profile)
            self._set_inputs(shapes)
            self._set_outputs()
            self._prepared = shapes, profile
        for name, feed in self._feeds.items():
            if isinstance(feed, np.ndarray):
                self.inputs[name].array[...] = feed
        wait_for_writers([feed for feed in self._feeds.values() if isinstance(feed, GpuFeed)], self.gpu)

    def upload(self) -> None:
        """Queue the copies of the prepared feeds into the input buffers."""
        for name, feed in self._feeds.items():
            buffer = self.inputs[name]
            if isinstance(feed, GpuFeed):
                for rows in feed.copies:
                    self.gpu.copy(buffer.address, feed.address, rows)
            else:
                buffer.upload()
        self._resident |= self._stored_feeds

    def launch(self) -> None:
        self._require(self.launcher.launch(self._context), "run the engine")

    def download(self) -> None:
        """Queue the copies of the outputs into their buffers' pinned memory."""
        for buffer in self.outputs.values():
            buffer.download()

    def copy_outputs(self) -> dict[str, GpuArray]:
        """Queue the copies of the outputs into new arrays on the GPU."""
        return {name: self.pool.copy_of(buffer) for name, buffer in self.outputs.items()}

    def finish(self) -> None:
        """Wait for what is queued, and then let go of the feeds, whose memory is their owner's again."""
        self.gpu.synchronise()
        self._feeds = {}

    def close(self) -> None:
        self.finish()
        self.launcher.forget()  # a graph must not outlive its context
        if self._cache:
            self._cache.save()
        del self._context, self._config, self._cache, self._engine, self._runtime  # TensorRT needs this order
        for buffer in (*self.inputs.values(), *self.outputs.values()):
            buffer.release()
        self._stored_feeds, self._resident = {}, {}
        self.pool.close()

    def _set_profile(self, number: int) -> None:
        """Switch the context. It then needs every shape again. The switch is queued on the stream that runs it."""
        if number == self._profile:
            return
        self._profile = None  # until it has switched
        try:
            is_set = self._context.set_optimization_profile_async(number, self.gpu.stream)
        except RuntimeError:  # how the bindings report a failure
            is_set = False
        self._require(is_set, f"switch to profile {number}")
        self._profile = number

    def _set_inputs(self, shapes: Shapes) -> None:
        for name, buffer in self.inputs.items():
            buffer.shape = shapes[name]
            # Room for the largest shape of any profile, so that the address never changes and stored values stay.
            most = max(math.prod(size.max for size in profile.ranges[name]) for profile in self.profiles)
            buffer.reserve(most * buffer.dtype.itemsize)
            self._require(self._context.set_input_shape(name, buffer.shape), f"take the shape of '{name}'")
            self._bind(name, buffer)
        if not self._shapes_fit():
            sizes = ", ".join(f"'{name}' is {format_shape(shape)}" for name, shape in shapes.items())
            raise InputError(f"the inputs don't fit each other ({sizes}): {self._reason()}.", "Check their sizes.")

    def _set_outputs(self) -> None:
        for name, buffer in self.outputs.items():
            shape = tuple(self._context.get_tensor_shape(name))
            if -1 not in shape:
                buffer.shape = shape
                buffer.reserve(buffer.nbytes)
                self._bind(name, buffer)
            else:  # its length depends on the data
                if name not in self._allocators:
                    self._allocators[name] = allocator_for(buffer, self._trt)
                self._require(self._context.set_output_allocator(name, self._allocators[name]), f"allocate '{name}'")
                self.launcher.rule_out_graph(f"the length of '{name}' depends on the data")

    def _configure_rtx(self, folder: Path, engine: bytes, options: RunOptions) -> None:
        self._config = config = self._engine.create_runtime_config()
        self._require(config is not None, "configure the engine")
        if options.waits_for_kernels:
            strategies = self._trt.DynamicShapesKernelSpecializationStrategy
            config.dynamic_shapes_kernel_specialization_strategy = strategies.EAGER
        self._cache = RuntimeCache(folder, engine, config)
        self.errors.clear()  # a cache that was turned down is not the reason for a later failure

    def _load_error(self, path: Path, settings: Settings) -> ConversionError:
        supported = rtx_capabilities(self._trt)
        if supported and (error := why_not_loaded(Gpu(self.gpu.name, self.gpu.capability), settings, supported)):
            return error
        return ConversionError(
            f"TensorRT {self._trt.__version__} can't load '{path}': {self._reason()}.",
            "An engine is tied to its GPU and TensorRT version. Run `trtprep build` on this machine.",
        )

    def _shapes_fit(self) -> bool:
        try:
            return not (self._context.infer_shapes() or self.errors)
        except RuntimeError:  # how the bindings report sizes that contradict each other
            return False

    def _bind(self, name: str, buffer: Buffer) -> None:
        self._require(self._context.set_tensor_address(name, buffer.address), f"take the address of '{name}'")

    def _require(self, done: bool, what: str) -> None:
        if not done:
            raise ConversionError(f"TensorRT could not {what}: {self._reason()}.")

    def _reason(self) -> str:
        return first_line(self.errors[0]) if self.errors else "it gives no reason"


def _input_ranges(engine: TrtObject, name: str, profile: int) -> tuple[Range, ...]:
    shape = tuple(engine.get_tensor_shape(name))
    if -1 not in shape:
        return tuple(map(Range.of, shape))
    smallest, tuned, largest = map(tuple, engine.get_tensor_profile_shape(name, profile))
    return tuple(map(Range, smallest, tuned, largest))


def _load(library: str, plugins: list[str]) -> TrtModule:
    try:
        trt = importlib.import_module(library)
        for path in plugins:
            ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    except (ImportError, OSError) as error:
        raise ConversionError(
            f"what the engine was built with can't be loaded here ({first_line(error)}).",
            "Install it, or run `trtprep build` on this machine.",
        ) from None
    if not hasattr(trt.ICudaEngine, "num_io_tensors"):
        raise ConversionError(f"TensorRT {trt.__version__} is too old to run from here.", "Use the bundle's build.sh.")
    return trt


def _logger(trt: TrtModule, errors: list[str]) -> TrtObject:
    class Logger(trt.ILogger):
        def log(self, severity: TrtObject, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                errors.append(message)

    logger = Logger()
    _LOGGERS.append(logger)
    return logger
