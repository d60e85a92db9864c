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
        missing = sorted(template.__abstractmethods__)
        if missing:
            raise InputError(f"the template {template.__name__} lacks {', '.join(missing)}")
        template = template()
    if not isinstance(template, Template):
        raise InputError(f"{wanted} is not a nosa_tune.Template")
    fault = _fault(template)
    if fault:
        raise InputError(f"the template {type(template).__name__} {fault}")
    return template


def sized(template: Template, workload: Workload, sizes: Mapping[str, int | str]) -> Workload:
    """Gives the workload the template's own sizes: those given, and defaults for the rest."""
    unknown = [name for name in sizes if name not in template.own_sizes]
    if unknown:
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
    """Says what is wrong with a template, as the end of a sentence, or returns None."""
    required = ("name", "config", "depends_on", "launch", "reference")
    missing = [name for name in required if not hasattr(template, name)]
    if missing:
        return f"lacks {', '.join(missing)}"
    if type(tunables().get(template.name, template)) is not type(template):
        return f"has the name {template.name!r}, which a built-in one has"
    if type(template).__module__ == "__main__":
        return "must be in a module that the search's workers can import, not in the main script"
    known = {*Workload.__annotations__, "group", "tokens"} - {"sizes"}
    unknown = [name for name in template.depends_on if name not in known]
    if unknown:
        return f"depends on {unknown[0]!r}, which is not one of {', '.join(sorted(known))}"
    own_sizes = template.own_sizes
    if not isinstance(own_sizes, Mapping) or not all(
        isinstance(name, str) and type(size) is int and size > 0 for name, size in own_sizes.items()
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
