"""A kernel autotuner and runtime for long-context sparse attention. What `__all__` lists is public."""

from typing import TYPE_CHECKING, Any

from nosa_tune.dispatch.plan import Plan
from nosa_tune.errors import (
    CapacityError,
    CheckpointError,
    DatabaseError,
    InputError,
    NosaTuneError,
    NotTunedError,
    SearchError,
)
from nosa_tune.kernel_templates.budget import Budget
from nosa_tune.kernel_templates.template import Config, Cost, Template
from nosa_tune.kernel_templates.workload import Gpu, Workload
from nosa_tune.runtime.cache import Cache
from nosa_tune.runtime.loading import load
from nosa_tune.runtime.model import Model, PrefillOutput
from nosa_tune.runtime.operator import sparse_attention
from nosa_tune.runtime.tuned import TunedKernel

if TYPE_CHECKING:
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
    "NotTunedError",
    "Plan",
    "PrefillOutput",
    "SearchError",
    "Template",
    "TunedKernel",
    "Workload",
    "load",
    "sparse_attention",
    "tune",
]


def __getattr__(name: str) -> Any:
    """Running a model never imports Optuna."""
    if name == "tune":
        from nosa_tune.search.tuning import tune

        return tune
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
