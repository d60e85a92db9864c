"""A plan: the configs that a call runs, and where each came from."""

from dataclasses import dataclass, field

from nosa_tune.dispatch.schedule import ScheduleConfig
from nosa_tune.dispatch.winners import Origin
from nosa_tune.kernel_templates.template import Config, Template
from nosa_tune.kernel_templates.workload import Workload
from nosa_tune.utils.gpu import Gpu


@dataclass(frozen=True)
class Choice:
    """The config that one template runs, and where it came from."""

    config: Config
    source: Origin = Origin.DEFAULT
    stale: str | None = None  # what has changed since it was tuned

    @property
    def exact(self) -> bool:
        return self.source in (Origin.DATABASE, Origin.SHIPPED)

    def __str__(self) -> str:
        origin = f"{self.source}; stale: {self.stale}" if self.stale else self.source
        return f"{self.config}  ({origin})"


@dataclass(frozen=True)
class Plan:
    """`choices` maps the schedule's and each template's name to its config."""

    workload: Workload
    gpu: Gpu
    method: str
    offload: bool
    choices: dict[str, Choice]
    templates: dict[str, Template] = field(default_factory=dict, repr=False)

    @property
    def schedule(self) -> ScheduleConfig:
        """The schedule's config. Only a prefill's plan has one."""
        return next(
            choice.config
            for choice in self.choices.values()
            if isinstance(choice.config, ScheduleConfig)
        )

    @property
    def exact(self) -> bool:
        """Whether every config was tuned for this very workload on this very GPU."""
        return all(choice.exact for choice in self.choices.values())

    @property
    def stale(self) -> bool:
        return any(choice.stale for choice in self.choices.values())

    @property
    def source(self) -> Origin:
        """The least trustworthy of the choices' sources."""
        return max((choice.source for choice in self.choices.values()), key=list(Origin).index)

    def __str__(self) -> str:
        return "\n".join(f"{name:<16} {choice}" for name, choice in self.choices.items())
