"""A kernel autotuner and runtime for long-context sparse attention. What `__all__` lists is public."""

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
    from nosa_tune.basics.gpu import Gpu
    from nosa_tune.dispatch.plan import Plan
    from nosa_tune.integrations.hugging_face import register_transformers
    from nosa_tune.kernel_templates.budget import Budget
    from nosa_tune.kernel_templates.template import Config, Cost, Template
    from nosa_tune.kernel_templates.workload import Workload
    from nosa_tune.runtime.cache import Cache
    from nosa_tune.runtime.decode.request import Token
    from nosa_tune.runtime.loading import load
    from nosa_tune.runtime.model import Model, PrefillOutput
    from nosa_tune.runtime.operator import sparse_attention
    from nosa_tune.runtime.tuned import TunedKernel
    from nosa_tune.search.autotune.decorator import autotune
    from nosa_tune.search.autotune.patch import patch_triton
    from nosa_tune.search.tuning import tune

__version__ = "0.1.0"
__all__ = [
    "Budget",
    "Cache",
    "CapacityError",
    "CheckpointError",
    "Config",
    "Cost",
    "DatabaseError",
    "Gpu",
    "InputError",
    "Model",
    "NosaTuneError",
    "NotFiniteError",
    "NotTunedError",
    "Plan",
    "PrefillOutput",
    "SearchError",
    "Template",
    "Token",
    "TunedKernel",
    "Workload",
    "autotune",
    "load",
    "patch_triton",
    "register_transformers",
    "sparse_attention",
    "tune",
]
_HOMES = {
    "basics.gpu": ("Gpu",),
    "dispatch.plan": ("Plan",),
    "integrations.hugging_face": ("register_transformers",),
    "kernel_templates.budget": ("Budget",),
    "kernel_templates.template": ("Config", "Cost", "Template"),
    "kernel_templates.workload": ("Workload",),
    "runtime.cache": ("Cache",),
    "runtime.decode.request": ("Token",),
    "runtime.loading": ("load",),
    "runtime.model": ("Model", "PrefillOutput"),
    "runtime.operator": ("sparse_attention",),
    "runtime.tuned": ("TunedKernel",),
    "search.autotune.decorator": ("autotune",),
    "search.autotune.patch": ("patch_triton",),
    "search.tuning": ("tune",),
}


def __getattr__(name: str) -> Any:
    """Each name is imported when it is first used, so that the command starts at once and a model needs no Optuna."""
    for home, names in _HOMES.items():
        if name in names:
            return globals().setdefault(name, getattr(importlib.import_module(f"{__name__}.{home}"), name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if "torch" in sys.modules:  # then there is nothing to save, and the custom op is registered before any compiling
    __getattr__("sparse_attention")
