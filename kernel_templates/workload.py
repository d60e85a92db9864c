"""What a kernel's speed depends on: the work, in buckets, and the GPU."""

from dataclasses import MISSING, dataclass, field, fields, replace
from typing import Literal

import torch

from nosa_tune.kernel_templates.cache.view import BLOCK_TOKENS
from nosa_tune.kernel_templates.selection.budget import Budget
from nosa_tune.utils.buckets import bucket

Phase = Literal["prefill", "decode"]
OWN = "sizes."  # in a key, it starts the names of a template's own sizes
SAMPLE_TOKENS = 8192  # the most tokens in one timed launch: enough to fill any GPU many times over
# The same limit on the CPU, where the interpreter is some million times slower than a GPU.
INTERPRETED_TOKENS = 8


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def lossy_name(quantization: str, attention_bits: int) -> str:
    """Names the options that give up accuracy for speed. It is empty if there are none."""
    options = [quantization] if quantization else []
    if attention_bits == 8:
        options.append("8-bit attention")
    return "+".join(options)


class Sizes(dict[str, int]):
    """A template's own sizes, by name. They are not changed once made."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


@dataclass(frozen=True, kw_only=True)
class Workload:
    """One layer's shape and a call's size.

    `batch`, `queries` and `keys` are buckets, of the longest sequence.
    """

    hidden: int = 0  # none, for attention on its own
    mlp: int = 0
    q_heads: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype
    budget: Budget
    batch: int
    queries: int
    keys: int
    phase: Phase = "prefill"  # in decode, `queries` is 1 and `keys` is for the cache at the start
    qk_norm: bool = False  # whether each head of q and k is normed
    quantization: str = ""  # "fp8", for the layers' products
    attention_bits: int = 16  # or 8, for q, K and the windows
    coarse: bool = False  # whether query scores take their normalisers from coarse windows
    dense_len: int = 0  # a token before this position attends to every block
    sizes: Sizes = field(default_factory=Sizes)  # for a template that has its own

    @property
    def group(self) -> int:
        return self.q_heads // self.kv_heads

    @property
    def tokens(self) -> int:
        """The tokens in a typical launch."""
        return min(bucket(self.batch * self.queries), SAMPLE_TOKENS)

    @property
    def selects(self) -> bool:
        """Whether any token sees more blocks than the budget covers."""
        return self.keys > max(self.budget.total * BLOCK_TOKENS, self.dense_len)

    @property
    def lossy(self) -> str:
        return lossy_name(self.quantization, self.attention_bits)

    @property
    def precision(self) -> str:
        """The number format, as reports name it."""
        name = dtype_name(self.dtype)
        return f"{name}+{self.lossy}" if self.lossy else name

    def as_prefill(self) -> "Workload":
        """The prefill that reads all its keys."""
        return replace(self, phase="prefill", queries=self.keys)

    def timed_on(self, device: torch.device) -> "Workload":
        """The part that is timed: all on a GPU, and a few tokens of one sequence on the CPU."""
        if device.type == "cuda":
            return self
        return replace(self, batch=1, queries=min(self.queries, INTERPRETED_TOKENS))


# A key leaves these out where they have their default, so that adding one loses no stored winner.
OPTIONAL = {
    attribute.name: attribute.default
    for attribute in fields(Workload)
    if attribute.default is not MISSING and attribute.name != "phase"
}


def multiprocessors(device: torch.device) -> int:
    """Counts the programs of a persistent kernel. Off the GPU, any number will do."""
    if device.type != "cuda":
        return 3
    return torch.cuda.get_device_properties(device).multi_processor_count
