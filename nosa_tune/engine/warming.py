"""Compiling a plan's kernels side by side. Its first call would compile them one by one."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import triton
from triton.runtime import JITFunction, driver
from triton.runtime.jit import KernelParam

from nosa_tune.dispatch.kernels import Kernels
from nosa_tune.engine.decoder import Decoder
from nosa_tune.engine.engine import Engine
from nosa_tune.kernel_templates.cache.address import Strided
from nosa_tune.models.forward import forward
from nosa_tune.utils import host
from nosa_tune.utils.gpu import computing_on
from nosa_tune.utils.launches import intercepting

_one_at_a_time = threading.Lock()


@cache
def start_triton() -> list[Future[Any]]:
    """Starts Triton's own set-up, which hashes its files and builds its driver for seconds."""
    threads = ThreadPoolExecutor()
    return [
        threads.submit(lambda: triton.runtime.cache.triton_key()),
        threads.submit(lambda: driver.default),
    ]


@contextmanager
def compiling(device: torch.device) -> Iterator[None]:
    """Makes this thread's launches compile on all cores, and run nothing. It waits for them."""
    seen: set[object] = set()

    def compile_instead(
        compile_kernel: partial[Any], kernel: JITFunction, *arguments: Any, **options: Any
    ) -> None:
        given = dict(zip(kernel.arg_names, arguments, strict=False)) | options
        kinds = [
            _as_compiled(parameter, given.pop(parameter.name, None)) for parameter in kernel.params
        ]
        del given["grid"]
        key = (kernel.fn, *kinds, *given.items())
        if key not in seen:
            seen.add(key)
            threads.submit(_compile, compile_kernel, device)

    wait(start_triton())  # or every thread would do that for itself
    with (
        _one_at_a_time,
        ThreadPoolExecutor(host.cores()) as threads,
        intercepting(compile_instead),
        computing_on(device),
    ):
        yield


def _as_compiled(parameter: KernelParam, value: Any) -> object:
    """Takes the part of an argument that decides which kernel is compiled."""
    if parameter.is_constexpr:
        return value
    return value[1:] if type(value) is Strided else type(value)


def _compile(compile_kernel: partial[Any], device: torch.device) -> None:
    """Compiles a kernel and builds its launcher, but leaves binding that to the first launch.

    Triton 3.6 loads every launcher as a module of one name, so threads that load them at once can
    get each other's.
    """
    with computing_on(device), suppress(Exception):  # the real launch will report it
        kernel = compile_kernel()
        if kernel.module is None:  # else it has been launched before
            driver.active.launcher_cls(kernel.src, kernel.metadata)


def rehearse_prefill(engine: Engine, kernels: Kernels) -> None:
    """Launches all that a prefill does. Two layers are enough for any model."""
    engine = _two_layers(engine)
    for held, count in engine.method.backend.rehearsed_tokens(kernels):
        storage = engine.new_storage([held + count])
        storage.lengths = [held]
        engine.run(kernels, storage, [np.zeros(count, np.int64)], np.full((1, 1), count - 1))


def rehearse_step(
    engine: Engine, kernels: Kernels, batch: int, blocks: int, pool_blocks: int | None
) -> None:
    engine = _two_layers(engine)
    decoder = Decoder(engine, kernels, engine.new_storage([1] * batch), blocks, pool_blocks)
    tokens = torch.zeros(batch, dtype=torch.int64, device=engine.device)
    engine.weights.logits(kernels, forward(decoder.attention, tokens))


def _two_layers(engine: Engine) -> Engine:
    weights = engine.weights.first_layers(2)
    shape = replace(engine.shape, layers=len(weights.layers))
    return replace(engine, weights=replace(weights, architecture=shape))
