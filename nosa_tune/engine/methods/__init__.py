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
    "dense": Method(DENSE),
    "sparse": Method(SPARSE, usual_offloads=(False, True)),
    # It shares sparse's schedule, since its prefill gives the very same logits.
    "infinigen": InfiniGen(SparseBackend("infinigen", SPARSE.scorer), usual_offloads=(True,)),
    "sparda": Sparda(SPARDA, usual_offloads=(True,)),
    "adaptive": Adaptive(ADAPTIVE),
}
PUBLISHED = "dense", "sparse", "infinigen", "sparda"


def parse_method(name: str) -> Method:
    """Finds a built-in method, or imports a rule that is named as `module:Class`."""
    text = str(name).strip()
    if ":" in text:
        scorer = RuleScorer.named(text)
        rule_digest = fingerprint(type(scorer.rule).summarise, scorer.rule)
        return Method(SparseBackend(text, scorer), rule_digest=rule_digest)
    if text.lower() in METHODS:
        return METHODS[text.lower()]
    raise InputError(
        f"the method must be one of {', '.join(METHODS)}, or a rule as module:Class, not {name!r}"
    )


def parse_attention(name: str | None, threshold: float | None) -> Backend:
    """Finds a method's attention, for a model that another library runs.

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
    """Finds a method that a file names. No rule is imported, so that reading runs nobody's code."""
    return Method(SparseBackend(name, RuleScorer(Rule()))) if ":" in name else parse_method(name)


def tunables() -> dict[str, Tunable]:
    """Every template and schedule, by the name that its results are stored under."""
    return {**TEMPLATES, **{method.schedule.name: method.schedule for method in METHODS.values()}}
