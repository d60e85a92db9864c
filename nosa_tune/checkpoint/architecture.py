"""A model's shape, read from its `config.json`.

Whatever nosa-tune would compute wrongly is refused by name.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from nosa_tune.checkpoint.families import (
    family_of,
    has_cis,
    layers_without_rope,
    refuse_unsupported,
    sliding_window,
)
from nosa_tune.checkpoint.quantised import check_quantization_config
from nosa_tune.checkpoint.rope import Rope, longest_sequence, make_rope, rope_settings
from nosa_tune.errors import CheckpointError, InputError
from nosa_tune.kernel_templates.cache.view import (
    BLOCK_TOKENS,
    HEAD_DIMS,
    STRIDE_TOKENS,
    WINDOW_TOKENS,
)
from nosa_tune.kernel_templates.selection.budget import Budget
from nosa_tune.kernel_templates.workload import Workload, lossy_name
from nosa_tune.utils.buckets import bucket


@dataclass(frozen=True, kw_only=True)
class Architecture:
    layers: int
    hidden: int
    mlp: int
    q_heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    eps: float
    rope: Rope
    trained_length: int
    tied: bool
    has_cis: bool  # NOSA's `A` and `delta`, which a Llama lacks
    # A sliding window that covers the trained length. No sequence may be longer.
    window: int | None = None
    coarse: bool = False  # as in `Workload`
    dense_len: int = 0
    layers_without_rope: frozenset[int] = frozenset()
    qkv_bias: bool = False
    qk_norm: bool = False  # an RMSNorm over each head of q and of k
    # muP's factors on the embedding, on each branch that is added to the residual stream, and on
    # the logits.
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    # For random weights whose picks agree: how much of a query differs from token to token.
    query_noise: float | None = None
    quantization: str = ""  # the user's choice: "fp8" for the layers' products, or nothing
    attention_bits: int = 16  # also the user's choice

    @classmethod
    def from_config(cls, config: dict[str, Any], rope_theta: float | None = None) -> "Architecture":
        family = family_of(config)
        config = family.defaults | config
        refuse_unsupported(family, config)
        check_quantization_config(config.get("quantization_config"))
        hidden = _size(config, "hidden_size")
        q_heads = _size(config, "num_attention_heads")
        kv_heads = _size(config, "num_key_value_heads", q_heads)
        head_dim = _size(config, "head_dim", hidden // q_heads)
        mlp = _size(config, "intermediate_size")
        layers = _size(config, "num_hidden_layers")
        if head_dim not in HEAD_DIMS:
            raise CheckpointError(f"head_dim {head_dim} is not supported, only 64, 128 and 256")
        if q_heads % kv_heads:
            raise CheckpointError(f"{q_heads} query heads do not divide into {kv_heads} groups")
        if hidden % 8 or mlp % 8:
            raise CheckpointError("hidden_size and intermediate_size must be multiples of 8")
        try:
            settings = rope_settings(config, family.rope_theta)
            if rope_theta is not None:
                settings["rope_theta"] = rope_theta
            rope = make_rope(settings, head_dim)
            eps = float(config.get("rms_norm_eps", 1e-6))
            longest = longest_sequence(settings)
        except KeyError as error:
            raise CheckpointError(f"the config's RoPE settings lack {error}") from None
        except CheckpointError:
            raise
        except (TypeError, ValueError, AttributeError, RuntimeError, ArithmeticError) as error:
            raise CheckpointError(
                f"the config's RoPE or norm settings are malformed: {error}"
            ) from None
        numbers = (eps, rope.attention_factor, *rope.frequencies, *rope.short_frequencies)
        if not all(0 < number < math.inf for number in numbers):
            raise CheckpointError(
                "rope_theta, the RoPE factors and rms_norm_eps must be positive and finite"
            )
        return cls(
            layers=layers,
            hidden=hidden,
            mlp=mlp,
            q_heads=q_heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            vocab=_size(config, "vocab_size"),
            eps=eps,
            rope=rope,
            trained_length=longest,
            window=sliding_window(family, config, longest),
            tied=bool(config.get("tie_word_embeddings")),
            has_cis=has_cis(config),
            layers_without_rope=layers_without_rope(family, config, layers),
            qkv_bias=family.qkv_bias,
            qk_norm=family.qk_norm,
            **(_mup_scales(config, hidden, layers) if family.mup else {}),
        )

    @property
    def qkv_width(self) -> int:
        return (self.q_heads + 2 * self.kv_heads) * self.head_dim

    @property
    def lossy(self) -> str:
        return lossy_name(self.quantization, self.attention_bits)

    def check_window(self, length: int) -> None:
        if self.window and length > self.window:
            raise InputError(
                f"a sequence of {length:,} tokens is longer than the model's sliding window of "
                f"{self.window:,}"
            )

    def workload(
        self, dtype: torch.dtype, budget: Budget, batch: int, queries: int, cached: int = 0
    ) -> Workload:
        return Workload(
            hidden=self.hidden,
            mlp=self.mlp,
            q_heads=self.q_heads,
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            dtype=dtype,
            budget=budget,
            batch=bucket(batch),
            queries=bucket(queries),
            keys=bucket(cached + queries),
            qk_norm=self.qk_norm,
            quantization=self.quantization,
            attention_bits=self.attention_bits,
            coarse=self.coarse or self.attention_bits == 8,
            dense_len=self.dense_len,
        )

    def step_workload(
        self, dtype: torch.dtype, budget: Budget, batch: int, cached: int
    ) -> Workload:
        return replace(self.workload(dtype, budget, batch, cached), queries=1, phase="decode")


def _size(config: dict[str, Any], name: str, default: int | None = None) -> int:
    value = default if config.get(name) is None else config[name]
    if type(value) is not int or not 0 < value < 2**31:
        raise CheckpointError(f"the config's {name} must be a positive integer, not {value!r}")
    return value


def _mup_scales(config: dict[str, Any], hidden: int, layers: int) -> dict[str, Any]:
    for name in ("scale_emb", "scale_depth", "dim_model_base"):
        if type(config.get(name)) not in (int, float) or not 0 < config[name] < 1e9:
            raise CheckpointError(
                f"the config's {name} must be a positive number, not {config.get(name)!r}"
            )
    return {
        "embedding_scale": config["scale_emb"],
        "residual_scale": config["scale_depth"] / math.sqrt(layers),
        "logit_scale": config["dim_model_base"] / hidden,
    }


def stated_budget(
    config: dict[str, Any], sparse_configs: Sequence[Any], *, has_cis: bool
) -> Budget:
    """Finds a model's own budget. Of the `sparse_configs`, later ones win, key by key."""
    family_budget = family_of(config).budget
    given = [settings for settings in sparse_configs if settings is not None]
    if not given:
        return family_budget or Budget.RELEASE
    if not all(isinstance(settings, dict) for settings in given):
        raise CheckpointError("sparse_config must be an object or null")
    merged = {name: value for settings in given for name, value in settings.items()}
    return budget_from(merged, family_budget or Budget.PAPER, has_cis=has_cis)


def stated_rule(
    config: dict[str, Any], sparse_configs: Sequence[Any], *, has_cis: bool
) -> dict[str, Any]:
    """Finds `coarse` and `dense_len`, for a family that has them.

    A negative length is OpenBMB's way to say none.
    """
    length = family_of(config).dense_len
    if has_cis or length is None:
        return {}
    for settings in sparse_configs:
        if settings and settings.get("dense_len") is not None:
            length = settings["dense_len"]
    if type(length) is not int or length >= 2**31:
        raise CheckpointError(f"sparse_config's dense_len must be an integer, not {length!r}")
    return {"coarse": True, "dense_len": max(length, 0)}


def budget_from(sparse_config: dict[str, Any], usual: Budget, *, has_cis: bool) -> Budget:
    """Reads the budget in a `sparse_config`. Missing keys take the `usual` values."""
    fixed = {
        "block_size": BLOCK_TOKENS,
        "kernel_size": WINDOW_TOKENS,
        "kernel_stride": STRIDE_TOKENS,
    }
    for name, only in (fixed | {"use_nope": False}).items():
        if sparse_config.get(name) not in (None, only):
            raise CheckpointError(
                f"sparse_config's {name}={sparse_config[name]!r} is not supported, only {only}"
            )
    window_size = _size(sparse_config, "window_size", usual.local * BLOCK_TOKENS)
    local, rest = divmod(window_size, BLOCK_TOKENS)
    if rest:
        raise CheckpointError(f"sparse_config's window_size must be a multiple of {BLOCK_TOKENS}")
    return Budget(
        total=_size(sparse_config, "topk", usual.total - usual.local) + local,
        # Without cis, the caller makes every free pick one by query.
        select=_size(sparse_config, "select_blocks", usual.select) if has_cis else 1,
        local=local,
        init=sparse_config.get("init_blocks", usual.init),
    )
