"""A *job* is one run of a user's program, with all its processes."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Line:
    """The launches of one kernel, from one place and at like sizes, that were treated alike."""

    kernel: str  # with its module
    site: str = ""  # the file and line of its first launch
    sizes: str = ""
    outcome: str = ""  # what changed, or why nothing did
    note: str = ""  # why constants stayed, though something else changed
    grid: list[str] = field(default_factory=list)  # as in a winner's evidence
    guards: list[str] = field(default_factory=list)
    calls: int = 0
    # Of one launch, or 0 if it is not known.
    before_us: float = 0.0
    after_us: float = 0.0
    memory_us: float = 0.0  # that a copy of its tensors takes, which no config can beat

    @property
    def total_us(self) -> float:
        return self.calls * self.after_us


@dataclass(frozen=True, kw_only=True)
class Job:
    command: str
    created: str
    lines: list[Line]  # from the one with the most GPU time
