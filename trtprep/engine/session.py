"""Run one engine as the bundle's run.py does, and add GPU arrays, CUDA graphs and TensorRT-RTX's runtime cache."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from trtprep.bundle.manifest import Manifest
from trtprep.engine.buffers import Buffer
from trtprep.engine.cuda import Cuda, Gpu
from trtprep.engine.gpu_arrays import GpuArray, Pool
from trtprep.engine.gpu_feeds import GpuFeed, read_gpu_feed, wait_for_writers
from trtprep.engine.launchers import Launcher, graph_launcher
from trtprep.engine.profiles import Shapes, why_not_taken
from trtprep.engine.rtx_gpus import why_not_loaded
from trtprep.engine.runtime_cache import RuntimeCache
from trtprep.engine.standalone import Context
from trtprep.engine.trt_api import TrtObject, rtx_capabilities
from trtprep.errors import ConversionError, InputError
from trtprep.options.build_settings import Settings
from trtprep.options.profile import Profile
from trtprep.options.shapes import Range

Feed = np.ndarray | GpuFeed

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


class Session(Context):
    """A loaded engine, with its execution context and buffers. Every method is called inside `gpu.current()`.

    One run is `prepare`, `upload`, `launch`, then `download` or `copy_outputs`, and last `finish`.
    """

    error = ConversionError
    input_error = InputError
    inputs: dict[str, Buffer]
    outputs: dict[str, Buffer]

    def __init__(self, folder: Path, manifest: Manifest, gpu: Cuda, options: RunOptions) -> None:
        self.gpu = gpu
        self._folder, self._ties, self._options = folder, manifest.ties, options
        self._config: TrtObject | None = None
        self._cache: RuntimeCache | None = None
        super().__init__(folder, json.loads(manifest.to_json()), gpu.stream, partial(Buffer, gpu))
        if self._cache:
            self._cache.save()  # now too, since a server may be killed and never close
        self.profiles = [  # as the engine has them, with the inputs of fixed shape too
            Profile({name: tuple(map(Range._make, axes)) for name, axes in ranges.items()}) for ranges in self.ranges
        ]
        self.pool = Pool(gpu, most_spares=_SPARE_CALLS * len(self._names))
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
        self._feeds = {name: self._feed(name, values[name]) for name in self.inputs if name not in self._resident}
        shapes = {name: buffer.shape for name, buffer in self.inputs.items()}
        self.set_shapes(shapes | {name: feed.shape for name, feed in self._feeds.items()}, profile)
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
        self._require(self.launcher.launch(self._enqueue, self._context), "run the engine")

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
        self._context = None  # before its configuration and cache, which go before the engine
        self._config = self._cache = None
        super().close()
        self._stored_feeds, self._resident = {}, {}
        self.pool.close()

    def _feed(self, name: str, given: object) -> Feed:
        """Return the feed in a form that can be copied. Refuse it if its values don't fit the input's type."""
        feed, dtype = read_gpu_feed(name, given, self.gpu), self.inputs[name].dtype
        if feed is None:
            return self.checked(name, given)
        if feed.dtype != dtype:
            raise InputError(
                f"'{name}' is {feed.dtype}, and the engine takes {dtype}. An array on the GPU is not cast.",
                f"Cast it first, as with `array.astype('{dtype}')` or `tensor.to(torch.{dtype})`.",
            )
        return feed

    def _deserialise(self, content: bytes) -> TrtObject:
        engine = super()._deserialise(content)
        if engine is not None and hasattr(self._trt, "IRuntimeCache"):
            self._configure_rtx(engine, content)
        if engine is None and (supported := rtx_capabilities(self._trt)):
            gpu = Gpu(self.gpu.name, self.gpu.capability)
            if error := why_not_loaded(gpu, Settings(**self._settings), supported):
                raise error
        return engine

    def _configure_rtx(self, engine: TrtObject, content: bytes) -> None:
        self._config = config = engine.create_runtime_config()
        self._require(config is not None, "configure the engine")
        if self._options.waits_for_kernels:
            strategies = self._trt.DynamicShapesKernelSpecializationStrategy
            config.dynamic_shapes_kernel_specialization_strategy = strategies.EAGER
        self._cache = RuntimeCache(self._folder, content, config)
        self._log.clear()  # a cache that was turned down is not the reason for a later failure

    def _new_context(self) -> TrtObject:
        self.launcher = (
            graph_launcher(self.gpu, self._trt, self._config) if self._options.cuda_graph else Launcher(self.gpu)
        )
        if self._config is None:
            return super()._new_context()
        return self._engine.create_execution_context(self._config)  # this compiles the kernels that the cache lacks

    def _set_profile(self, number: int) -> None:
        self.launcher.forget()  # every change to the context starts here, and a CUDA graph survives none
        super()._set_profile(number)

    def _set_outputs(self, shapes: Shapes) -> None:
        super()._set_outputs(shapes)
        for name in self._allocators:
            self.launcher.rule_out_graph(f"the length of '{name}' depends on the data")

    def _shapes_error(self, shapes: Shapes, fits_a_profile: bool) -> Exception:
        return why_not_taken(self.profiles, self._ties, shapes) or super()._shapes_error(shapes, fits_a_profile)
