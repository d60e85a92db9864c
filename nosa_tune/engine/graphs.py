"""CUDA graphs, which replay many launches for the host's cost of one."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import torch


@dataclass(frozen=True)
class _Replay:
    graph: torch.cuda.CUDAGraph
    run: Callable[[], object]  # keeps alive the tensors that the graph reads

    def __call__(self) -> None:
        self.graph.replay()


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all graphs, since cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)


@contextmanager
def _no_collection() -> Iterator[None]:
    """Collecting some old pinned cache or graph would wait for the GPU, which ruins a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def captured(run: Callable[[], object], device: torch.device) -> Callable[[], object]:
    """Calls `run` once, which compiles its kernels, and returns what repeats its launches.

    On the CPU that is `run`.
    """
    if device.type != "cuda":
        run()
        return run
    graph = torch.cuda.CUDAGraph()
    stream = _capture_stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream), _no_collection():
        run()
        # `torch.cuda.graph` would first give all cached memory back to the driver, which takes
        # tenths of a second.
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            run()
        finally:
            graph.capture_end()
    torch.cuda.current_stream(device).wait_stream(stream)
    return _Replay(graph, run)
