"""All CUDA-graph capture. A step is a function of fixed shapes that reads nothing back to the host.

Its only argument is its key: a frozen value with everything on the host that its launches depend on.

A step runs eagerly the first time that its key comes up, and is captured right after. An engine's first
capture empties PyTorch's cache of free memory, which a capture cannot do for itself.
"""

import contextlib
import contextvars
import gc
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from .. import backends
from ..backends.streams import capture_stream, side_streams
from .profiling import record_function

MAX_GRAPHS = 96  # for one engine and device, besides the pinned ones; the least recently used goes first
MAX_RESERVE = 2**30  # bytes; a large batch of short texts never needs its longest pass
# Resetting a graph drops its stream's cuBLAS workspace. Before that, PyTorch could only drop every stream's.
RESET_DROPS_WORKSPACE = torch.__version__ >= "2.12.0a0"

T = TypeVar("T")
Key = TypeVar("Key", bound=Hashable)
capturing = contextvars.ContextVar("capturing", default=True)
pinning = contextvars.ContextVar("pinning", default=False)


@contextlib.contextmanager
def _setting(variable: contextvars.ContextVar[bool], value: bool) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def eager() -> contextlib.AbstractContextManager[None]:
    """Run the very same steps without graphs, to compare against."""
    return _setting(capturing, False)


def pinned() -> contextlib.AbstractContextManager[None]:
    """The graphs of the steps that run meanwhile are never evicted."""
    return _setting(pinning, True)


class GraphRunner(Protocol):
    def run(self, step: Callable[[Key], T], key: Key, capturable: bool) -> T:
        """Return `step(key)`. With equal keys, it must launch the same work on the same buffers."""


GraphFactory = Callable[[torch.device, int], GraphRunner]  # given the bytes that the largest step needs


class Graphs:
    """The graphs of one engine on one device.

    They share a memory pool, so what a step returns is good only until the next step runs.
    """

    def __init__(self, device: torch.device, reserve: int = 0) -> None:
        self.device = device
        self._reserve = min(reserve, MAX_RESERVE)
        self._kept: OrderedDict[Hashable, tuple[torch.cuda.CUDAGraph, Any]] = OrderedDict()
        self._pinned: set[Hashable] = set()

    def __len__(self) -> int:
        return len(self._kept)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._kept

    def run(self, step: Callable[[Key], T], key: Key, capturable: bool) -> T:
        with backends.on(self.device):
            if not (capturable and self.device.type == "cuda" and capturing.get()):
                return step(key)
            if pinning.get():
                self._pinned.add(key)
            if key not in self._kept:
                return self._run_and_capture(step, key)
            self._kept.move_to_end(key)
            graph, result = self._kept[key]
            with record_function(f"poebridge.replay.{type(key).__name__}"):
                graph.replay()
            return result

    def _run_and_capture(self, step: Callable[[Key], T], key: Key) -> T:
        if not self._kept:
            # The pools of dead graphs stay reserved until this call: a capture never frees cached memory.
            torch.cuda.empty_cache()
        # The first run is the real one, and doubles as the warm-up: capturing executes nothing.
        main, stream = torch.cuda.current_stream(), capture_stream(self.device)
        stream.wait_stream(main)
        try:
            with torch.cuda.stream(stream):
                result = step(key)
                self._kept[key] = self._capture(step, key)
        finally:
            main.wait_stream(stream)
        if len(loose := [each for each in self._kept if each not in self._pinned]) > MAX_GRAPHS:
            del self._kept[loose[0]]
        return result

    def _capture(self, step: Callable[[Key], T], key: Key) -> tuple[torch.cuda.CUDAGraph, T]:
        graph = torch.cuda.CUDAGraph()
        pool = next((other.pool() for other, _ in self._kept.values()), None)
        try:
            with _undisturbed(self.device), _recording(graph, pool or torch.cuda.graph_pool_handle()):
                if pool is None:
                    # Buckets grow with the text. One slab, freed at once, lets them all share their memory.
                    torch.empty(self._reserve, dtype=torch.uint8, device=self.device)
                return graph, step(key)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise RuntimeError(
                f"CUDA graph capture of {key} failed ({error}); backend='torch' needs no graphs"
            ) from error


class Carrier:
    """Fixed buffers outside the graphs' pool, in which one step's results wait for the next."""

    def __init__(self) -> None:
        self._buffers: dict[Hashable, Tensor] = {}

    def carried(self, name: Hashable, value: Any) -> Any:
        """A copy of a tensor, or of named tuples of them. Equal names and shapes get the same buffers."""
        if hasattr(value, "_fields"):
            return value._make(self.carried((name, field), x) for field, x in value._asdict().items())
        if not isinstance(value, Tensor):
            return value
        if (place := (name, value.shape, value.dtype)) not in self._buffers:
            self._buffers[place] = value.new_empty(value.shape)
        return self._buffers[place].copy_(value)


def _call_private(name: str, *arguments: Any) -> None:
    """Any release of PyTorch may drop these. Each only guards against a quirk of the present ones."""
    if (function := getattr(torch._C, name, None)) is not None:
        function(*arguments)


@contextlib.contextmanager
def _undisturbed(device: torch.device) -> Iterator[None]:
    """Keep a capture from depending on what other code may free.

    PyTorch keeps a cuBLAS workspace for each stream, and frees it when a graph of that stream dies, or when
    Inductor captures. Dropped before a capture, it is made anew inside the graph's own pool. Dropped again
    after it, it is not lent to work outside that pool.
    """
    collecting = gc.isenabled()
    gc.disable()  # collecting another graph in mid-capture would void this one
    try:
        _drop_workspaces(device)
        yield
    except BaseException:
        with contextlib.suppress(RuntimeError):  # or a workspace would keep the dead pool alive
            _drop_workspaces(device)
        raise
    else:
        _drop_workspaces(device)
    finally:
        if collecting:
            gc.enable()


def _drop_workspaces(device: torch.device) -> None:
    """Only those of our own streams, since other code's graphs may hold the addresses of the others."""
    if not RESET_DROPS_WORKSPACE:
        return _call_private("_cuda_clearCublasWorkspaces")
    for stream in (capture_stream(device), *side_streams(device)):
        with torch.cuda.stream(stream):
            _capture_and_discard(device)


def _capture_and_discard(device: torch.device) -> None:
    """On the current stream. The graph allocates nothing, and has one kernel, since an empty one warns."""
    graph, mark = torch.cuda.CUDAGraph(), torch.empty(1, device=device)
    graph.capture_begin(capture_error_mode="thread_local")
    try:
        mark.zero_()
    finally:
        graph.capture_end()
    graph.reset()


@contextlib.contextmanager
def _recording(graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
    graph.capture_begin(pool=pool, capture_error_mode="thread_local")
    try:
        yield
    except BaseException:
        try:
            graph.capture_end()
        except RuntimeError:
            # CUDA voided the capture, and PyTorch has left its allocator and generator in capture mode.
            with contextlib.suppress(RuntimeError, TypeError):
                for name in ("_cuda_endAllocateToPool", "_cuda_releasePool"):
                    _call_private(name, torch.cuda.current_device(), pool)
            with contextlib.suppress(RuntimeError):
                _capture_and_discard(torch.device("cuda"))
        raise
    graph.capture_end()
