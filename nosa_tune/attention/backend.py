"""What each method's attention provides: it summarises keys, selects blocks and attends."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from nosa_tune.dispatch.dispatcher import assemble
from nosa_tune.dispatch.kernels import Kernels
from nosa_tune.dispatch.plan import Choice
from nosa_tune.dispatch.schedule import Schedule, ScheduleConfig, Templates
from nosa_tune.errors import InputError
from nosa_tune.kernel_templates.attention.softmax import new_tally
from nosa_tune.kernel_templates.cache.batch import Batch
from nosa_tune.kernel_templates.cache.view import (
    BLOCK_TOKENS,
    WIDE_HEAD,
    KVView,
    blocks_for,
    logit_scale,
)
from nosa_tune.kernel_templates.decode.step import Step
from nosa_tune.kernel_templates.examples import attention_inputs
from nosa_tune.kernel_templates.template import Config, Rehearsal, Tunable
from nosa_tune.kernel_templates.workload import Workload
from nosa_tune.utils.gpu import CPU


class Context(NamedTuple):
    """What one layer's attention works with."""

    kernels: Kernels
    kv: KVView
    scale: float  # as `logit_scale` gives it
    tally: Tensor  # as `new_tally` makes it


class Backend(ABC):
    """One method's attention. K and V are in the view before any of its calls.

    q and `out` are [tokens, q_heads, head_dim], and contiguous.
    """

    name: str
    schedule: Schedule
    selects = True  # whether it has a budget
    threshold: float | None = None  # for a method that has a threshold instead
    has_windows = True

    @abstractmethod
    def prefill_templates(self, config: ScheduleConfig, workload: Workload) -> Templates:
        """Lists all that `summarise` and `prefill` can launch under this schedule."""

    @abstractmethod
    def step_templates(self) -> Templates:
        """Lists all that `step` can launch."""

    def templates(
        self, workload: Workload, offload: bool, schedule: ScheduleConfig | None
    ) -> Templates:
        """Makes a back end a `Recipe` for plans of attention alone."""
        if self.selects and workload.head_dim == WIDE_HEAD:
            raise InputError(
                f"heads of {WIDE_HEAD} channels run with dense and adaptive, "
                f"but not with {self.name}"
            )
        if schedule is None:
            return self.step_templates()
        return self.prefill_templates(schedule, workload)

    def with_threshold(self, threshold: float | None) -> "Backend":
        if threshold is not None:
            raise InputError(f"a threshold is for the adaptive method, not for {self.name}")
        return self

    def summary(self, head_dim: int, dtype: torch.dtype) -> Tensor | None:
        """Makes a `meta` tensor like the one that it keeps for each page in `summaries`."""
        return None

    def chunks(self, kernels: Kernels, batch: Batch) -> list[tuple[slice, Batch]]:
        """Splits a long batch into the parts that it takes best at a time, with their rows."""
        return batch.split(kernels.plan.schedule.chunk)

    def looks_ahead(self, batch: Batch) -> bool:
        """Whether, in this prefill, later tokens may have a say in what earlier ones attend to."""
        return False

    def rehearsed_tokens(self, kernels: Kernels) -> list[tuple[int, int]]:
        """Lists prefills, by first position and count, that launch all that any prefill does.

        By default that is one, over the blocks on both sides of where selection begins.
        """
        last = min(kernels.first_to_select, blocks_for(kernels.plan.workload.keys) - 1)
        first = last
        if kernels.dense_len:
            first = max(min(last, blocks_for(kernels.dense_len) - 1), 0)
        return [(first * BLOCK_TOKENS, (last + 1 - first) * BLOCK_TOKENS)]

    def summarise(self, context: Context, batch: Batch) -> None:
        """Sees every token that a prefill adds, even one whose query is never attended."""
        return

    @abstractmethod
    def prefill(self, context: Context, q: Tensor, batch: Batch, out: Tensor) -> Tensor:
        """Attends, and returns the result. That is `out`, unless a library has made its own."""

    @abstractmethod
    def step(self, context: Context, q: Tensor, step: Step, out: Tensor) -> None:
        """Attends for one new token of each sequence. It must not wait for the GPU."""

    def rehearsal(
        self, config: Config, workload: Workload, device: torch.device, forecast_heads: int = 0
    ) -> Rehearsal:
        """Makes a prefill with this schedule. With `forecast_heads`, it gets a forecast too."""

        def choose(tunable: Tunable) -> Choice:
            return Choice(config if tunable is self.schedule else tunable.config())

        kernels = Kernels(assemble(workload, CPU, self, offload=False, choose=choose), launch=True)
        q, kv, batch = attention_inputs(workload, device)
        context = Context(kernels, kv, logit_scale(workload.head_dim), new_tally(device))
        arguments = context, q, batch, torch.empty_like(q)
        if forecast_heads:
            return self.prefill, (*arguments, q[:, :forecast_heads].contiguous())
        return self.prefill, arguments


def aligned(q: Tensor) -> Tensor:
    """Copies q if it is not contiguous and aligned to 16 bytes, as the kernels need it."""
    if q.is_contiguous() and q.data_ptr() % 16 == 0:
        return q
    return q.clone(memory_format=torch.contiguous_format)
