"""The kernel templates. A class in any file here that has a `name` is one."""

import importlib
import pkgutil

from nosa_tune.kernel_templates.template import Template, template_of
from nosa_tune.utils.fingerprint import settle_cache_keys

_FILES = [
    file.name
    for file in pkgutil.walk_packages(__path__, f"{__name__}.")
    if "hopper" not in file.name
]
TEMPLATES: dict[str, Template] = {
    kind.name: template_of(kind)
    for module in map(importlib.import_module, _FILES)
    for kind in vars(module).values()
    if isinstance(kind, type) and issubclass(kind, Template) and "name" in vars(kind)
}
settle_cache_keys(__name__)
