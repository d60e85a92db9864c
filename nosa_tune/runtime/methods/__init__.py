"""The methods. Each file here defines one, as a `Method` named `METHOD`, and adding one takes nothing else."""

import importlib
import pkgutil

from nosa_tune.errors import InputError
from nosa_tune.kernel_templates import TEMPLATES
from nosa_tune.kernel_templates.template import Tunable
from nosa_tune.runtime.method import Method

_FOUND = [importlib.import_module(f"{__name__}.{file.name}").METHOD for file in pkgutil.iter_modules(__path__)]
METHODS: dict[str, Method] = {method.name: method for method in sorted(_FOUND, key=lambda method: method.rank)}


def parse_method(name: str) -> Method:
    if method := METHODS.get(str(name).strip().lower()):
        return method
    raise InputError(f"the method must be one of {', '.join(METHODS)}, not {name!r}")


def tunables() -> dict[str, Tunable]:
    """Every template and schedule, by the name that its results are stored under."""
    return {**TEMPLATES, **{method.schedule.name: method.schedule for method in METHODS.values()}}
