"""The kernel templates. A class in any file here that has a `name` is one."""

import importlib
import pkgutil

from nosa_tune.kernel_templates.template import Template, template_of
from nosa_tune.utils.fingerprint import settle_cache_keys


def _find_templates() -> dict[str, Template]:
    templates = {}
    for file in pkgutil.walk_packages(__path__, f"{__name__}."):
        if "hopper" in file.name:  # Gluon is imported only by the configs that use it
            continue
        for kind in vars(importlib.import_module(file.name)).values():
            if isinstance(kind, type) and issubclass(kind, Template) and "name" in vars(kind):
                templates[kind.name] = template_of(kind)
    return templates


TEMPLATES = _find_templates()
settle_cache_keys(__name__)
