"""A call as a problem for the tuner."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from triton import Config

from nosa_tune.basics.gpu import Gpu
from nosa_tune.db.records import Json
from nosa_tune.search.autotune.call import Call
from nosa_tune.search.autotune.decorator import inputs_of
from nosa_tune.search.autotune.naming import as_label
from nosa_tune.search.autotune.snapshot import Snapshot, snapshot_of
from nosa_tune.search.autotune.testbed import Judging, KernelTestbed, Launches
from nosa_tune.search.core.problem import Problem


@dataclass(frozen=True, kw_only=True)
class KernelProblem(Problem):
    """Its configs are labels."""

    identity: tuple[str, Json, str, str]
    listed: tuple[str, ...]
    widened: tuple[str, ...]
    snapshot: Snapshot
    tolerance: float | None
    has_reference: bool
    race_seconds = 0.1

    name = property(lambda self: self.identity[0])
    key = property(lambda self: self.identity[1])
    fingerprint = property(lambda self: self.identity[2])
    measured_as = property(lambda self: self.identity[3])

    def space(self, gpu: Gpu) -> dict[str, Json]:
        return {label: json.loads(label) for label in (*self.listed, *self.widened)}

    def parse(self, values: Json) -> str:
        return as_label(values)

    def starting_points(self) -> list[str]:
        return list(self.listed)

    def required(self) -> list[str]:
        return list(self.listed)

    def rehearsal(self, config: str) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        launches, tensors = _on_meta(self.snapshot)

        def launch(*tensors: torch.Tensor) -> None:
            launches.prepare(config)
            launches.launch(config)

        return launch, tensors

    def testbed(self) -> KernelTestbed:
        return KernelTestbed(self.snapshot, self.device, self.tolerance)


@lru_cache(1)
def _on_meta(snapshot: Snapshot) -> tuple[Launches, tuple[torch.Tensor, ...]]:
    tensors = snapshot.tensors(snapshot.buffers(torch.device("meta")))
    return snapshot.part(0, tensors), tuple(tensors)


@contextmanager
def problem_of(call: Call, widened: dict[str, Config]) -> Iterator[KernelProblem]:
    assert call.device
    configs = call.listed | widened
    launches = Launches(
        call.kernel,
        call.args,
        kwargs={label: call.launch_with(config) for label, config in configs.items()},
        hooks={label: config.pre_hook for label, config in configs.items()},
    )
    # The measuring worker loads both from one pickle, so that hooks which share a global still do.
    with snapshot_of(launches, (launches, _judging(call))) as snapshot:
        yield KernelProblem(
            device=call.device,
            identity=(call.name, call.key, call.fingerprint, call.measured_as),
            listed=tuple(call.listed),
            widened=tuple(widened),
            snapshot=snapshot,
            tolerance=call.options.tolerance,
            has_reference=call.options.reference is not None,
        )


def _judging(call: Call) -> Judging:
    tuner, reference = call.tuner, call.options.reference
    values = call.defaults | call.arguments | call.launch_with(next(iter(call.listed.values())))
    inputs = inputs_of(reference, tuner.arg_names) if reference else []
    # `warmup`, `rep` and `use_cuda_graph` are settings of a timer that needs a GPU.
    needs_a_gpu = tuner.num_warmups is not None or tuner.num_reps is not None or tuner.use_cuda_graph
    on_gpu = call.device is not None and call.device.type == "cuda"
    return Judging(
        reset_to_zero=[name for name in tuner.reset_to_zero if values.get(name) is not None],
        restore_value=[name for name in tuner.restore_value if values.get(name) is not None],
        pre_hook=tuner.pre_hook if tuner.user_defined_pre_hook else None,
        post_hook=tuner.post_hook if tuner.user_defined_post_hook else None,
        do_bench=tuner._do_bench if on_gpu or not needs_a_gpu else None,  # noqa: SLF001
        reference=reference,
        reference_inputs={name: values[name] for name in inputs if name in values},
    )
