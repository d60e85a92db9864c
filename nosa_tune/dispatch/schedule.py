"""A plan's schedule: which algorithm runs, and on how many tokens at a time."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from nosa_tune.kernel_templates import TEMPLATES
from nosa_tune.kernel_templates.examples import HEAD_SHAPE
from nosa_tune.kernel_templates.fingerprint import digest
from nosa_tune.kernel_templates.template import Config, Key, Tunable
from nosa_tune.kernel_templates.workload import Gpu, Workload

MethodName = Literal["dense", "sparse", "infinigen", "sparda"]
EVERY_LAYER = ("rms_norm", "rope_cis", "gate_up")
TRANSFERS = ("store_pages", "gather_pages")


@dataclass(frozen=True)
class ScheduleConfig(Config):
    chunk: Literal[4096, 8192, 16384, 32768] = 16384  # tokens per matrix product

    def attention_templates(self, workload: Workload, scoring: tuple[str, ...]) -> tuple[str, ...]:
        raise NotImplementedError


@dataclass(frozen=True)
class DenseSchedule(ScheduleConfig):
    attention: Literal["cudnn", "kernel"] = "cudnn"

    def attention_templates(self, workload: Workload, scoring: tuple[str, ...]) -> tuple[str, ...]:
        return ("dense",)  # cuDNN leaves it short sequences, continued ones and the ends of odd lengths


@dataclass(frozen=True)
class SparseSchedule(ScheduleConfig):
    span: Literal[2048, 4096, 8192, 16384] = 8192  # tokens per round of scoring, selection and attention
    attention: Literal["block_tail", "token_tail", "per_token"] = "token_tail"  # either tail goes with the core

    def flaw(self, workload: Workload, gpu: Gpu) -> str | None:
        return "a span lies within a chunk" if self.span > self.chunk else None

    def attention_templates(self, workload: Workload, scoring: tuple[str, ...]) -> tuple[str, ...]:
        tails = workload.selects and workload.budget.tail > 0
        tail = (self.attention,) if tails and self.attention != "per_token" else ()
        finish = "per_token" if self.attention == "per_token" else "core"
        return "compress", *(scoring if tails else ()), "selection", *tail, finish


def sequences_that_matter(workload: Workload) -> int:
    """Sequences beyond those that fill the largest chunk only repeat the same work."""
    return min(workload.batch, -(-32768 // workload.queries))


class Schedule(Tunable):
    """A schedule is searched like a template, by timing a real layer with the templates' winners."""

    config: type[ScheduleConfig]

    def __init__(self, name: str, config: type[ScheduleConfig], scoring: tuple[str, ...] = ()) -> None:
        self.name, self.config, self.scoring = name, config, scoring
        self.depends_on = ("hidden", "mlp", *HEAD_SHAPE, *(("budget",) if scoring else ()), "batch", "queries", "keys")

    def key(self, workload: Workload) -> Key:
        return super().key(workload) | {"batch": sequences_that_matter(workload)}

    @cached_property
    def fingerprint(self) -> str:
        sparse = ("compress", *self.scoring, "selection", "block_tail", "token_tail", "core", "per_token")
        return digest(TEMPLATES[name].fingerprint for name in (*EVERY_LAYER, *(sparse if self.scoring else ("dense",))))

    def starting_points(self) -> list[Config]:
        default = self.config()
        points: list[Config] = [
            default,
            *(default.but(attention=choice) for choice in self.config.space()["attention"]),
        ]
        if not self.scoring:
            return points
        by_block = default.but(attention="block_tail")
        return [*points, by_block.but(chunk=32768, span=16384), by_block.but(chunk=8192)]

    def templates(self, config: ScheduleConfig, workload: Workload, offload: bool) -> tuple[str, ...]:
        """The templates that a prefill with this schedule can launch."""
        return *EVERY_LAYER, *config.attention_templates(workload, self.scoring), *(TRANSFERS if offload else ())


_BY_QUERY = Schedule("sparse_schedule", SparseSchedule, ("query_scores",))
# InfiniGen shares Sparse's schedule, and offload has no say in it, so that all four give the very same logits.
SCHEDULES: dict[MethodName, Schedule] = {
    "dense": Schedule("dense_schedule", DenseSchedule),
    "sparse": _BY_QUERY,
    "infinigen": _BY_QUERY,
    "sparda": Schedule("sparda_schedule", SparseSchedule, ("forecast_scores",)),
}


_STEP_SCORING: dict[MethodName, tuple[str, ...]] = {
    "sparse": ("step_scores",),
    "infinigen": ("step_scores", "step_speculation"),
    "sparda": ("step_forecast",),
}


def step_templates(method: MethodName, offload: bool) -> tuple[str, ...]:
    """The templates of a decode step, which has no schedule."""
    if method == "dense":
        return "rms_norm", "append", "gate_up", "step_dense"
    fetching = ("admit", "fetch_pages") if offload else ()
    return "rms_norm", "append", "gate_up", *_STEP_SCORING[method], "step_selection", *fetching, "step_attention"


def tunables() -> dict[str, Tunable]:
    """Every template and schedule, by the name that its results are stored under."""
    return {**TEMPLATES, **{schedule.name: schedule for schedule in SCHEDULES.values()}}
