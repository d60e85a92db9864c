"""Templates that users write: finding one by its name, and checking it before any work is done."""

from collections.abc import Mapping
from dataclasses import replace

from nosa_tune.engine.methods import tunables
from nosa_tune.errors import InputError
from nosa_tune.kernel_templates import TEMPLATES
from nosa_tune.kernel_templates.template import Config, Template
from nosa_tune.kernel_templates.workload import Sizes, Workload
from nosa_tune.utils.arguments import check_count, import_named, parse_size

TemplateLike = Template | type[Template] | str


def find_template(wanted: TemplateLike) -> Template:
    """Takes a template, its class, `module:name` for either, or the name of a built-in one."""
    if isinstance(wanted, str) and ":" not in wanted:
        if wanted not in TEMPLATES:
            raise InputError(
                f"a template is module:name or one of {', '.join(TEMPLATES)}, not {wanted!r}"
            )
        return TEMPLATES[wanted]
    template = import_named(wanted, Template) if isinstance(wanted, str) else wanted
    if isinstance(template, type) and issubclass(template, Template):
        if missing := sorted(template.__abstractmethods__):
            raise InputError(f"the template {template.__name__} lacks {', '.join(missing)}")
        template = template()
    if not isinstance(template, Template):
        raise InputError(f"{wanted} is not a nosa_tune.Template")
    if fault := _fault(template):
        raise InputError(f"the template {type(template).__name__} {fault}")
    return template


def sized(template: Template, workload: Workload, sizes: Mapping[str, int | str]) -> Workload:
    """The workload with the template's own sizes: those given, and its defaults for the rest."""
    if unknown := [name for name in sizes if name not in template.own_sizes]:
        raise InputError(
            f"{template.name} has no size {unknown[0]!r}; "
            f"it has {', '.join(template.own_sizes) or 'none'}"
        )
    given = {
        name: check_count(name, parse_size(size) if isinstance(size, str) else size)
        for name, size in sizes.items()
    }
    return replace(workload, sizes=Sizes({**template.own_sizes, **given}))


def _fault(template: Template) -> str | None:
    required = ("name", "config", "depends_on", "launch", "reference")
    if missing := [name for name in required if not hasattr(template, name)]:
        return f"lacks {', '.join(missing)}"
    if type(tunables().get(template.name, template)) is not type(template):
        return f"has the name {template.name!r}, which a built-in one has"
    if type(template).__module__ == "__main__":
        return "must be in a module that the search's workers can import, not in the main script"
    known = {*Workload.__annotations__, "group", "tokens"} - {"sizes"}
    if unknown := [name for name in template.depends_on if name not in known]:
        return f"depends on {unknown[0]!r}, which is not one of {', '.join(sorted(known))}"
    own = template.own_sizes
    if not isinstance(own, Mapping) or not all(
        isinstance(n, str) and type(size) is int and size > 0 for n, size in own.items()
    ):
        return "needs own_sizes to map each name to a positive integer"
    try:
        if not issubclass(template.config, Config) or not all(template.config.space().values()):
            return "needs a Config whose fields are each a Literal[...] or a bool"
        template.config.parse(vars(template.config()))
        hash(template.config())
    except (TypeError, InputError) as error:
        return f"needs a frozen dataclass as its config, with every default in its space: {error}"
    return None
