"""The model families, each as it differs from a Llama, and what none of them may ask for."""

from dataclasses import dataclass, field
from typing import Any

from nosa_tune.errors import CheckpointError
from nosa_tune.kernel_templates.selection.budget import Budget

Settings = dict[str, Any]


@dataclass(frozen=True)
class Family:
    name: str  # as in "<name>ForCausalLM"; in lower case it is the `model_type`
    # What the family's own code takes for a missing key.
    defaults: Settings = field(default_factory=dict)
    rope_theta: float = 10000.0  # for a config that has none
    qkv_bias: bool = False
    qk_norm: bool = False
    mup: bool = False
    skips_rope: bool = False  # whether `no_rope_layers` has a say
    window_switch: bool = True  # whether `use_sliding_window` has a say
    budget: Budget | None = None  # the one that it was trained with, unless that is NOSA's
    # If it has OpenBMB's rule, it is dense up to here, and then has coarse normalisers.
    dense_len: int | None = None


_QWEN = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
_SMOLLM3 = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "tie_word_embeddings": True,
    "use_sliding_window": False,
    "no_rope_layer_interval": 4,
}
FAMILIES = (
    Family("Llama"),
    Family("Mistral", _MISTRAL, window_switch=False),
    Family("Qwen2", _QWEN, qkv_bias=True),
    Family("Qwen3", _QWEN | {"head_dim": 128}, qk_norm=True),
    Family("SmolLM3", _SMOLLM3, skips_rope=True, rope_theta=2e6),
    Family(
        "MiniCPM",
        {"tie_word_embeddings": True},
        mup=True,
        budget=Budget.parse("96,63,32,1"),
        dense_len=8192,
    ),
)


def class_names(config: Settings) -> list[str]:
    names = config.get("architectures") or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise CheckpointError(f"the config's architectures must be a list of names, not {names!r}")
    return names


def has_cis(config: Settings) -> bool:
    return any("sparse" in name.lower() or "nosa" in name.lower() for name in class_names(config))


def was_trained_sparse(config: Settings) -> bool:
    """Takes the config of any model, even one whose family we do not have."""
    if has_cis(config) or config.get("sparse_config") is not None:
        return True
    try:
        return family_of(config).budget is not None
    except CheckpointError:
        return False


def family_of(config: Settings) -> Family:
    """Finds the family by `model_type`, as transformers does. MiniCPM goes by its class."""
    by_type = {family.name.lower(): family for family in FAMILIES}
    names = class_names(config)
    key = "model_type"
    kind = config.get("model_type")
    if kind is None or "MiniCPMForCausalLM" in names:
        key = "architectures"
        kind = names[0].removesuffix("ForCausalLM").lower() if names else "llama"
        if has_cis(config):
            kind = "llama"
    if not isinstance(kind, str) or kind not in by_type:
        supported = ", ".join(family.name for family in FAMILIES)
        raise CheckpointError(
            f"an architecture other than {supported} is not supported (the config has "
            f"{key}={config[key]!r})"
        )
    return by_type[kind]


def refuse_unsupported(family: Family, config: Settings) -> None:
    """Raises for any feature that we would compute wrongly. `config` has the family's defaults."""
    # For each key: the feature that it turns on, and the values that leave it off.
    harmless: dict[str, tuple[str, tuple[Any, ...]]] = {
        "attention_bias": ("a bias on all of attention's products", (False, family.qkv_bias)),
        "mlp_bias": ("a bias in the MLP", (False,)),
        "hidden_act": ("an activation other than SiLU", ("silu", "swish")),
        "is_causal": ("attention that is not causal", (True,)),
        "num_experts": ("a mixture of experts", (0,)),
        "per_layer_config": ("a config for each layer", ({},)),
        "transformers_weights": ("a weight file with a name of its own", ()),
    }
    if not family.mup:
        scaling = f"muP scaling in a {family.name}"
        harmless["scale_emb"] = (scaling, (1,))
        harmless["scale_depth"] = (scaling, ())
        harmless["dim_model_base"] = (scaling, (config.get("hidden_size"),))
    for name, (feature, values) in harmless.items():
        if config.get(name) not in (None, *values):
            raise CheckpointError(
                f"{feature} is not supported (the config has, or implies, {name}={config[name]!r})"
            )


def layers_without_rope(family: Family, config: Settings, layers: int) -> frozenset[int]:
    """In spite of its name, `no_rope_layers` has a 1 for each layer that has RoPE."""
    if not family.skips_rope:
        return frozenset()
    has_rope = config.get("no_rope_layers")
    if has_rope is None:
        interval = config["no_rope_layer_interval"]
        if type(interval) is not int or interval < 1:
            raise CheckpointError(
                f"the config's no_rope_layer_interval must be a positive integer, not {interval!r}"
            )
        return frozenset(range(interval - 1, layers, interval))
    if (
        not isinstance(has_rope, list)
        or len(has_rope) < layers
        or any(flag not in (0, 1) for flag in has_rope)
    ):
        raise CheckpointError(
            f"the config's no_rope_layers must have a 0 or a 1 for each of its {layers} layers"
        )
    return frozenset(layer for layer in range(layers) if not has_rope[layer])


def sliding_window(family: Family, config: Settings, longest: int) -> int | None:
    """Finds any layer's sliding window.

    It must cover the `longest` sequence, and so never slide.
    """
    kinds = config.get("layer_types")
    window = config.get("sliding_window")
    if not isinstance(kinds, list):
        kinds = []
    others = [kind for kind in kinds if kind != "full_attention"]
    never_slides = type(window) is int and window >= longest
    if others:
        if set(map(str, others)) == {"sliding_attention"} and never_slides:
            return window
        raise CheckpointError(
            f"a sliding window is not supported (the config's layer_types has {others[0]!r})"
        )
    if window is None or not _may_slide(family, config):
        return None
    if never_slides:
        return window
    raise CheckpointError(
        f"a sliding window shorter than the model's {longest} tokens is not supported "
        f"(the config has, or implies, sliding_window={window!r})"
    )


def _may_slide(family: Family, config: Settings) -> bool:
    # Qwen's windows start at that layer, unless `layer_types` says.
    if "max_window_layers" in family.defaults:
        first = config["max_window_layers"]
        layers = config.get("num_hidden_layers")
        if config.get("layer_types") or (type(first) is type(layers) is int and first >= layers):
            return False
    return not family.window_switch or bool(config.get("use_sliding_window", True))
