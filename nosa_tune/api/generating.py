"""The options of a generation, checked before any work."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from nosa_tune.api.prompts import parse_stop_ids
from nosa_tune.checkpoint.vocabulary import Vocabulary
from nosa_tune.engine.engine import Engine
from nosa_tune.engine.request import Request
from nosa_tune.engine.sampling import Sampling
from nosa_tune.errors import InputError
from nosa_tune.utils.arguments import as_list, check_count, to_python


class GenerationOptions(TypedDict, total=False):
    """The options of one generation. The manual has each one's meaning."""

    max_new_tokens: int | Sequence[int]
    temperature: float
    top_p: float
    top_k: int | None
    repetition_penalty: float
    seed: int | None
    stop: str | Sequence[str] | None
    stop_ids: Sequence[int] | None
    pool_blocks: int | None


def with_checkpoints_sampling(
    generation_config: Mapping[str, Any], options: Mapping[str, Any]
) -> Any:
    """Fills in the options that are left out, from `generation_config.json`."""
    configured = {name: value for name, value in generation_config.items() if value is not None}
    chosen = {
        "temperature": configured.get("temperature", 1.0) if configured.get("do_sample") else 0.0
    }
    chosen["repetition_penalty"] = configured.get("repetition_penalty", 1.0)
    if options.get("temperature", chosen["temperature"]):
        chosen |= {
            name: configured[name]
            for name in ("top_p", "top_k")
            if configured.get(name, 0) not in (0, -1)
        }
    return chosen | dict(options)


def request_for(
    engine: Engine,
    vocabulary: Vocabulary,
    batch: int,
    *,
    max_new_tokens: int | Sequence[int] = 64,
    stop: str | Sequence[str] | None = None,
    stop_ids: Sequence[int] | None = None,
    pool_blocks: int | None = None,
    **sampling_options: Any,
) -> Request:
    given = to_python(max_new_tokens)
    limits = list(given) if isinstance(given, list | tuple) else [given] * batch
    if len(limits) != batch:
        raise InputError(
            f"max_new_tokens has {len(limits)} lengths, but there are {batch} sequences"
        )
    stops = [] if stop is None else as_list(stop)
    source = vocabulary.source
    if not all(isinstance(text, str) and text for text in stops):
        raise InputError(f"stop must be strings, none of them empty, not {stop!r}")
    if stops and vocabulary.tokenizer is None:
        raise InputError(f"stop needs a tokenizer, and {source.name} has no tokenizer.json")
    if pool_blocks is not None:
        if not (engine.offload and engine.method.selects):
            raise InputError("pool_blocks is for a sparse method with offload")
        pool_blocks = check_count("pool_blocks", pool_blocks, least=engine.budget.total)
    ends = parse_stop_ids(source.stop_ids() if stop_ids is None else stop_ids, engine.shape.vocab)
    limits = [check_count("max_new_tokens", limit) for limit in limits]
    return Request(limits, Sampling(engine.device, **sampling_options), ends, stops, pool_blocks)
