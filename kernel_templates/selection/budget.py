"""How many blocks a token attends to, and how they are chosen."""

from dataclasses import dataclass
from numbers import Integral
from typing import ClassVar

from nosa_tune.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Budget:
    """A token attends to `total` blocks of 64 tokens.

    The first `init` blocks, its own and the `local` before that are forced. It picks `select - 1`
    more by query score, and the rest by importance.
    """

    total: int
    select: int
    local: int
    init: int

    RELEASE: ClassVar["Budget"]
    PAPER: ClassVar["Budget"]

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            is_whole = isinstance(value, Integral) and not isinstance(value, bool)
            if not is_whole or abs(int(value)) >= 2**63:
                raise InputError(f"a budget counts whole blocks, but got {self!r}")
            object.__setattr__(self, name, int(value))
        least_total = self.init + self.local + self.select
        if self.local < 1 or self.select < 1 or self.init < 0 or self.total < least_total:
            raise InputError(
                f"invalid {self!r}: it needs local >= 1, select >= 1, "
                "init >= 0 and total >= init + local + select"
            )

    def __str__(self) -> str:
        return f"{self.total},{self.select},{self.local},{self.init}"

    @property
    def tail(self) -> int:
        """The number of blocks that differ from token to token. The others are the core."""
        return self.select - 1

    def by_query_only(self) -> "Budget":
        """InfLLM-V2's rule, for a model with no importance: every free pick is by query score."""
        return Budget(
            total=self.total,
            select=self.total - self.init - self.local,
            local=self.local,
            init=self.init,
        )

    @classmethod
    def parse(cls, text: str) -> "Budget":
        """Reads `release`, `paper` or `total,select,local,init`."""
        named = {"release": cls.RELEASE, "paper": cls.PAPER}.get(text.strip().lower())
        if named:
            return named
        try:
            total, select, local, init = map(int, text.split(","))
        except ValueError:
            raise InputError(
                f"a budget is release, paper or total,select,local,init, not {text!r}"
            ) from None
        return cls(total=total, select=select, local=local, init=init)


Budget.RELEASE = Budget(total=64, select=16, local=16, init=1)
Budget.PAPER = Budget(total=96, select=24, local=16, init=1)
