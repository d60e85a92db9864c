"""The methods, by name."""

from nosa_tune.attention import ADAPTIVE, DENSE, SPARDA, SPARSE
from nosa_tune.attention.backend import Backend
from nosa_tune.attention.rule import Rule, RuleScorer
from nosa_tune.attention.sparse import SparseBackend
from nosa_tune.engine.methods.adaptive import Adaptive
from nosa_tune.engine.methods.infinigen import InfiniGen
from nosa_tune.engine.methods.method import Method
from nosa_tune.engine.methods.sparda import Sparda
from nosa_tune.errors import InputError
from nosa_tune.kernel_templates import TEMPLATES
from nosa_tune.kernel_templates.template import Tunable
from nosa_tune.utils.fingerprint import fingerprint

METHODS: dict[str, Method] = {
    method.name: method
    for method in (
        Method(DENSE),
        Method(SPARSE, (False, True)),
        # Sparse's schedule gives the very same logits.
        InfiniGen(SparseBackend("infinigen", SPARSE.scorer), (True,)),
        Sparda(SPARDA, (True,)),
        Adaptive(ADAPTIVE),
    )
}
PUBLISHED = "dense", "sparse", "infinigen", "sparda"


def parse_method(name: str) -> Method:
    """A built-in one, or a rule as `module:Class`."""
    if ":" in (text := str(name).strip()):
        scorer = RuleScorer.named(text)
        return Method(
            SparseBackend(text, scorer),
            rule_digest=fingerprint(type(scorer.rule).summarise, scorer.rule),
        )
    if method := METHODS.get(text.lower()):
        return method
    raise InputError(
        f"the method must be one of {', '.join(METHODS)}, or a rule as module:Class, not {name!r}"
    )


def parse_attention(name: str | None, threshold: float | None) -> Backend:
    """A method's attention, for a model that another library runs.

    With no name, a threshold means `adaptive`.
    """
    if name is None:
        name = "sparse" if threshold is None else "adaptive"
    method = parse_method(name)
    if method.needs_engine:
        raise InputError(
            f"{method.name} needs the layer before each attention, "
            "so it runs only in nosa_tune.load"
        )
    return method.backend.with_threshold(threshold)


def stored_method(name: str) -> Method:
    """One that a file names.

    A rule is not imported, since reading results must run nobody's code.
    """
    return Method(SparseBackend(name, RuleScorer(Rule()))) if ":" in name else parse_method(name)


def tunables() -> dict[str, Tunable]:
    """Every template and schedule, by the name that its results are stored under."""
    return {**TEMPLATES, **{method.schedule.name: method.schedule for method in METHODS.values()}}
