"""What each method's attention provides: it summarises new keys, selects blocks and attends to
them.
"""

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
from nosa_tune.kernel_templates.cache.view import BLOCK_TOKENS, KVView, blocks_for, logit_scale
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
    """K and V are in the view before any of its calls. q and `out` are [tokens, q_heads, head_dim],
    and contiguous.
    """

    name: str
    schedule: Schedule
    selects = True  # whether it has a budget
    threshold: float | None = None  # or else one of these
    has_windows = True

    @abstractmethod
    def templates(
        self, workload: Workload, offload: bool, schedule: ScheduleConfig | None
    ) -> Templates:
        """All that a prefill with this schedule launches or, with none, a decode step."""

    def with_threshold(self, threshold: float | None) -> "Backend":
        if threshold is not None:
            raise InputError(f"a threshold is for the adaptive method, not for {self.name}")
        return self

    def summary(self, head_dim: int, dtype: torch.dtype) -> Tensor | None:
        """Like what it keeps for each page in the view's `summaries`, on the `meta` device."""
        return None

    def chunks(self, kernels: Kernels, batch: Batch) -> list[tuple[slice, Batch]]:
        """The parts of a long batch that it takes best at a time, with their rows."""
        return batch.split(kernels.plan.schedule.chunk)

    def looks_ahead(self, batch: Batch) -> bool:
        """Whether, in a prefill of this batch, later tokens may have a say in what earlier ones
        attend to.
        """
        return False

    def rehearsed_tokens(self, kernels: Kernels) -> list[tuple[int, int]]:
        """First positions and counts that launch all that any prefill does: the blocks on both
        sides of selection.
        """
        last = min(kernels.first_to_select, blocks_for(kernels.plan.workload.keys) - 1)
        first = max(min(last, blocks_for(kernels.dense_len) - 1), 0) if kernels.dense_len else last
        return [(first * BLOCK_TOKENS, (last + 1 - first) * BLOCK_TOKENS)]

    def summarise(self, context: Context, batch: Batch) -> None:
        """Sees every token that a prefill adds, even one whose query is never attended."""
        return

    @abstractmethod
    def prefill(self, context: Context, q: Tensor, batch: Batch, out: Tensor) -> Tensor:
        """The result, which is `out` unless a library has made its own."""

    @abstractmethod
    def step(self, context: Context, q: Tensor, step: Step, out: Tensor) -> None:
        """It never waits for the GPU, so a graph can hold it."""

    def rehearsal(
        self, config: Config, workload: Workload, device: torch.device, heads: int = 0
    ) -> Rehearsal:
        """For its schedule. With `heads`, it is given a forecast of so many too."""

        def choose(tunable: Tunable) -> Choice:
            return Choice(config if tunable is self.schedule else tunable.config())

        kernels = Kernels(assemble(workload, CPU, self, False, choose), launch=True)
        q, kv, batch = attention_inputs(workload, device)
        context = Context(kernels, kv, logit_scale(workload.head_dim), new_tally(device))
        return self.prefill, (
            context,
            q,
            batch,
            torch.empty_like(q),
            *[q[:, :heads].contiguous()] * bool(heads),
        )


def aligned(q: Tensor) -> Tensor:
    """As the kernels need it."""
    return (
        q
        if q.is_contiguous() and not q.data_ptr() % 16
        else q.clone(memory_format=torch.contiguous_format)
    )
