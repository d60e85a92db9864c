"""`nosa_tune.TunedKernel`: one template, launched with the config that the dispatcher chooses."""

from collections.abc import Mapping
from typing import Any

import torch

from nosa_tune.api.custom import TemplateLike, find_template, sized
from nosa_tune.api.loading import resolve
from nosa_tune.api.options import parse_budget
from nosa_tune.checkpoint.source import PathLike
from nosa_tune.dispatch.dispatcher import Dispatcher
from nosa_tune.dispatch.kernels import launches_kernels
from nosa_tune.dispatch.plan import Choice
from nosa_tune.errors import NotTunedError
from nosa_tune.kernel_templates.selection.budget import Budget
from nosa_tune.kernel_templates.workload import Workload
from nosa_tune.utils.arguments import check_count
from nosa_tune.utils.gpu import Gpu
from nosa_tune.utils.text import pairs


class TunedKernel:
    """One template, launched with its tuned config. The options are `load`'s.

    Only the model's config is read, for its shape, and the database is read once.
    """

    def __init__(
        self,
        template: TemplateLike,
        model: PathLike | None = None,
        *,
        budget: Budget | str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | str | None = None,
        db: PathLike | None = None,
        strict: bool = False,
        revision: str | None = None,
    ) -> None:
        self.template = find_template(template)
        self._strict = strict
        source, self.dtype, self.device = resolve(
            model, revision=revision, dtype=dtype, device=device
        )
        self._shape, self._budget = source.describe(parse_budget(budget), open_weights=False)
        self._dispatcher = Dispatcher.open(Gpu.of(self.device), db)
        self._choices: dict[Workload, Choice] = {}

    def workload(
        self, seqlen: int | None, *, batch: int, sizes: Mapping[str, Any] | None
    ) -> Workload:
        if seqlen is None and not {"tokens", "queries", "keys"} & set(self.template.depends_on):
            seqlen = 1
        batch = check_count("batch", batch)
        seqlen = check_count("seqlen", seqlen)
        if self.template.phase == "decode":
            workload = self._shape.step_workload(self.dtype, self._budget, batch, seqlen)
        else:
            workload = self._shape.workload(self.dtype, self._budget, batch, seqlen)
        if sizes or self.template.own_sizes:
            return sized(self.template, workload, sizes or {})
        return workload

    def choice(
        self, seqlen: int | None = None, *, batch: int = 1, sizes: Mapping[str, int] | None = None
    ) -> Choice:
        """Shows the config for `batch` sequences of `seqlen` tokens, with its `source`.

        A template with sizes of its own takes them in `sizes`, and needs no `seqlen` unless it
        depends on that too.
        """
        workload = self.workload(seqlen, batch=batch, sizes=sizes)
        if workload not in self._choices:
            self._choices[workload] = self._dispatcher.choose(self.template, workload)
        choice = self._choices[workload]
        if self._strict and not choice.exact:
            size = pairs(workload.sizes) or f"{batch} x {seqlen} tokens"
            raise NotTunedError(f"{self.template.name} is not tuned for {size} on this device")
        return choice

    def __call__(
        self,
        *arguments: Any,
        seqlen: int | None = None,
        batch: int = 1,
        sizes: Mapping[str, int] | None = None,
    ) -> Any:
        """Launches the template. On the CPU, outside the interpreter, it computes the reference."""
        config = self.choice(seqlen, batch=batch, sizes=sizes).config
        if launches_kernels(self.device):
            return self.template.launch(config, *arguments)
        return self.template.reference(*arguments)
