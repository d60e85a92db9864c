"""A kernel autotuner and runtime for long-context sparse attention.

What `__all__` lists is public.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from nosa_tune.errors import (
    CapacityError,
    CheckpointError,
    DatabaseError,
    InputError,
    NosaTuneError,
    NotFiniteError,
    NotTunedError,
    SearchError,
)

if TYPE_CHECKING:
    from nosa_tune.api.cache import Cache
    from nosa_tune.api.fitting import fit_indexer
    from nosa_tune.api.loading import load
    from nosa_tune.api.model import Model, PrefillOutput
    from nosa_tune.api.operator import sparse_attention
    from nosa_tune.api.tuned import TunedKernel
    from nosa_tune.attention.rule import Rule
    from nosa_tune.dispatch.plan import Plan
    from nosa_tune.engine.request import Token
    from nosa_tune.integrations.hugging_face import register_transformers
    from nosa_tune.kernel_templates.selection.budget import Budget
    from nosa_tune.kernel_templates.template import Config, Cost, Template
    from nosa_tune.kernel_templates.workload import Workload
    from nosa_tune.search.autotune.decorator import autotune
    from nosa_tune.search.autotune.patch import patch_triton
    from nosa_tune.search.plans.tune import tune
    from nosa_tune.utils.gpu import Gpu
    from nosa_tune.utils.space import Space

__version__ = "0.1.0"
_HOMES = {
    "api.cache": ("Cache",),
    "api.fitting": ("fit_indexer",),
    "api.loading": ("load",),
    "api.model": ("Model", "PrefillOutput"),
    "api.operator": ("sparse_attention",),
    "api.tuned": ("TunedKernel",),
    "attention.rule": ("Rule",),
    "dispatch.plan": ("Plan",),
    "engine.request": ("Token",),
    "integrations.hugging_face": ("register_transformers",),
    "kernel_templates.selection.budget": ("Budget",),
    "kernel_templates.template": ("Config", "Cost", "Template"),
    "kernel_templates.workload": ("Workload",),
    "search.autotune.decorator": ("autotune",),
    "search.autotune.patch": ("patch_triton",),
    "search.plans.tune": ("tune",),
    "utils.gpu": ("Gpu",),
    "utils.space": ("Space",),
}
__all__ = sorted(
    [*(name for name in globals() if name.endswith("Error")), *sum(_HOMES.values(), ())]
)


def __getattr__(name: str) -> Any:
    """Each name is imported when it is first used, so that the command starts at once and a model
    needs no Optuna.
    """
    for home, names in _HOMES.items():
        if name in names:
            return globals().setdefault(
                name, getattr(importlib.import_module(f"{__name__}.{home}"), name)
            )
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


# With PyTorch there is little to save, and the custom op is registered before any compiling. vLLM
# imports this package whether or not it is to use it.
if "torch" in sys.modules and "vllm" not in sys.modules:
    __getattr__("sparse_attention")
