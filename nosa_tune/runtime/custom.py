"""Templates that users write: finding one by its name, and checking it before any work is done."""

import pkgutil
import sys
from pathlib import Path

from nosa_tune.errors import InputError
from nosa_tune.kernel_templates import TEMPLATES
from nosa_tune.kernel_templates.template import Config, Template
from nosa_tune.kernel_templates.workload import Workload
from nosa_tune.runtime.methods import tunables

TemplateLike = Template | type[Template] | str


def find_template(wanted: TemplateLike) -> Template:
    """Takes a template, its class, `module:name` for either, or the name of a built-in one."""
    if isinstance(wanted, str) and ":" not in wanted:
        if wanted not in TEMPLATES:
            raise InputError(f"a template is module:name or one of {', '.join(TEMPLATES)}, not {wanted!r}")
        return TEMPLATES[wanted]
    try:
        if isinstance(wanted, str) and str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        found = pkgutil.resolve_name(wanted) if isinstance(wanted, str) else wanted
        template = found() if isinstance(found, type) and issubclass(found, Template) else found
    except Exception as error:  # a user's module can raise anything
        raise InputError(f"cannot load the template {wanted}: {type(error).__name__}: {error}") from error
    if not isinstance(template, Template):
        raise InputError(f"{wanted} is not a nosa_tune.Template")
    if fault := _fault(template):
        raise InputError(f"the template {type(template).__name__} {fault}")
    return template


def _fault(template: Template) -> str | None:
    required = ("name", "config", "depends_on", "launch", "reference")
    if missing := [name for name in required if not hasattr(template, name)]:
        return f"lacks {', '.join(missing)}"
    if type(tunables().get(template.name, template)) is not type(template):
        return f"has the name {template.name!r}, which a built-in one has"
    if type(template).__module__ == "__main__":
        return "must be in a module that the search's workers can import, not in the main script"
    known = {*Workload.__annotations__, "group", "tokens"}
    if unknown := [name for name in template.depends_on if name not in known]:
        return f"depends on {unknown[0]!r}, which is not one of {', '.join(sorted(known))}"
    try:
        if not issubclass(template.config, Config) or not all(template.config.space().values()):
            return "needs a Config whose fields are each a Literal[...] or a bool"
        template.config.parse(vars(template.config()))
        hash(template.config())
    except (TypeError, InputError) as error:
        return f"needs a frozen dataclass as its config, with every default in its space: {error}"
    return None
