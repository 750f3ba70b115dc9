"""The ways to queue one run of an engine: kernel by kernel, or as a CUDA graph."""

from __future__ import annotations

from collections.abc import Callable

from trtprep.engine.cuda import CAPTURE_LOCK, Cuda, CudaGraph
from trtprep.engine.trt_api import TrtModule, TrtObject

_NOT_CAPTURED = "it could not be captured, as happens with loops, conditionals and sizes that depend on the data"


class Launcher:
    """Has TensorRT queue the kernels one by one."""

    def __init__(self, gpu: Cuda, why_no_graph: str | None = None) -> None:
        self.gpu = gpu
        self.why_no_graph = why_no_graph  # set if a graph was asked for, and the engine runs without one

    def launch(self, enqueue: Callable[[], bool], context: TrtObject) -> bool:
        """Queue one run of the context, as `enqueue` does, and return whether TensorRT took it."""
        return enqueue()

    def forget(self) -> None:
        """Drop what was captured. Call this before any change to the context's shapes or addresses."""

    def rule_out_graph(self, reason: str) -> None:
        """Run without a graph from now on."""


class _GraphLauncher(Launcher):
    def rule_out_graph(self, reason: str) -> None:
        self.forget()
        self.why_no_graph = self.why_no_graph or reason


class _CapturingLauncher(_GraphLauncher):
    """Runs as usual once, captures the second run with the same shapes, and replays that from then on.

    There is one graph, not one for each set of shapes: TensorRT leaves it undefined what a graph does once its context
    has changed. The first run is not captured because TensorRT does its setting up for new shapes in it.
    """

    def __init__(self, gpu: Cuda) -> None:
        super().__init__(gpu)
        self._graph: CudaGraph | None = None
        self._has_run = False

    def launch(self, enqueue: Callable[[], bool], context: TrtObject) -> bool:
        if self._has_run and not self._graph and not self.why_no_graph:
            self._graph = self.gpu.capture(enqueue)
            if not self._graph:
                self.rule_out_graph(_NOT_CAPTURED)
        if self._graph:
            self._graph.launch()
            return True
        self._has_run = super().launch(enqueue, context)
        return self._has_run

    def forget(self) -> None:
        graph, self._graph, self._has_run = self._graph, None, False
        if graph:
            graph.destroy()


class _RtxLauncher(_GraphLauncher):
    """Leaves the graph to TensorRT-RTX, which captures it again when shapes or addresses change.

    Only it knows when the kernels for a shape have been compiled. A graph of ours would keep the slow, general ones.
    """

    def __init__(self, gpu: Cuda) -> None:
        super().__init__(gpu)
        self._has_asked = False

    def launch(self, enqueue: Callable[[], bool], context: TrtObject) -> bool:
        with CAPTURE_LOCK:  # any run may be the one that it captures
            if not super().launch(enqueue, context):
                return False
        if not self._has_asked:  # it falls back to ordinary runs without a word
            self._has_asked = True
            if not context.is_stream_capturable(self.gpu.stream):
                self.rule_out_graph(_NOT_CAPTURED)
        return True


def graph_launcher(gpu: Cuda, trt: TrtModule, rtx_config: TrtObject | None) -> Launcher:
    """Return a launcher that uses a CUDA graph, or that says why it can't. Call this before making the context."""
    if rtx_config is not None:
        if not hasattr(trt, "CudaGraphStrategy"):
            return Launcher(gpu, "TensorRT-RTX has CUDA graphs only from version 1.2, so upgrade it")
        rtx_config.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        return _RtxLauncher(gpu)
    if not gpu.has_graphs:
        return Launcher(gpu, "pycuda has no CUDA graphs, so install cuda-bindings")
    return _CapturingLauncher(gpu)
