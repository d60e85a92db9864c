"""Modules whose import is under way.

No other thread can import such a module, since it would wait for the thread that does. Another
process would run the module's top level again, and with it the call that started that process.
"""

import sys
from types import ModuleType


def being_imported() -> list[ModuleType]:
    modules = [module for module in list(sys.modules.values()) if isinstance(module, ModuleType)]
    return [module for module in modules if _is_initialising(module)]


def _is_initialising(module: ModuleType) -> bool:
    # Asking a lazy module for an attribute in the usual way would load it.
    spec = object.__getattribute__(module, "__dict__").get("__spec__")
    return getattr(spec, "_initializing", False)


def needs_unfinished_import(kind: type) -> bool:
    """Whether the class's module, or a package around it, is still being imported."""
    return any(
        f"{kind.__module__}.".startswith(f"{module.__name__}.") for module in being_imported()
    )
