"""What both ways into vLLM need for their plans."""

from dataclasses import dataclass, replace

from nosa_tune.attention.backend import Backend
from nosa_tune.dispatch.plan import Choice, Plan
from nosa_tune.dispatch.schedule import Schedule, ScheduleConfig, Templates
from nosa_tune.kernel_templates.workload import Workload
from nosa_tune.utils.buckets import bucket


@dataclass(frozen=True)
class WithTemplates:
    """A back end's plans, with the further templates that move keys and values for it."""

    backend: Backend
    prefill: Templates = ()
    decode: Templates = ()

    @property
    def name(self) -> str:
        return self.backend.name

    @property
    def schedule(self) -> Schedule:
        return self.backend.schedule

    def templates(
        self, workload: Workload, offload: bool, schedule: ScheduleConfig | None
    ) -> Templates:
        further = self.decode if schedule is None else self.prefill
        return *further, *self.backend.templates(workload, offload, schedule)


def with_fewest_launches(plan: Plan) -> Plan:
    """Gives a Gluon kernel's template its default config.

    Gluon's attention is the faster on the GPU, but takes the host two launches and seven tensor
    descriptors, where Triton's takes one and two.
    """
    choices = dict(plan.choices)
    for name, template in plan.templates.items():
        if getattr(choices[name].config, "kernel", None) == "gluon":
            choices[name] = Choice(template.config())
    return replace(plan, choices=choices)


def key_buckets(shortest: int, longest: int) -> list[int]:
    """Returns the buckets of all the lengths from `shortest` to `longest`."""
    buckets = [bucket(shortest)]
    while buckets[-1] < longest:
        buckets.append(bucket(buckets[-1] + 1))
    return buckets
