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
# The module that defines each public name, other than the errors.
_MODULES = {
    "Budget": "kernel_templates.selection.budget",
    "Cache": "api.cache",
    "Config": "kernel_templates.template",
    "Cost": "kernel_templates.template",
    "Gpu": "utils.gpu",
    "Model": "api.model",
    "Plan": "dispatch.plan",
    "PrefillOutput": "api.model",
    "Rule": "attention.rule",
    "Space": "utils.space",
    "Template": "kernel_templates.template",
    "Token": "engine.request",
    "TunedKernel": "api.tuned",
    "Workload": "kernel_templates.workload",
    "autotune": "search.autotune.decorator",
    "fit_indexer": "api.fitting",
    "load": "api.loading",
    "patch_triton": "search.autotune.patch",
    "register_transformers": "integrations.hugging_face",
    "sparse_attention": "api.operator",
    "tune": "search.plans.tune",
}
_ERRORS = [name for name in globals() if name.endswith("Error")]
__all__ = sorted([*_ERRORS, *_MODULES])


def __getattr__(name: str) -> Any:
    """Imports a name when it is first used, so that commands start at once, without Optuna."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_MODULES[name]}")
    globals()[name] = getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


# Once PyTorch is loaded, the import costs little, and it registers the custom op before anything
# is compiled. vLLM imports this package even when it will not use it.
if "torch" in sys.modules and "vllm" not in sys.modules:
    __getattr__("sparse_attention")
