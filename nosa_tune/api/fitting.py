"""`nosa_tune.fit_indexer`."""

import math
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from rich.console import Console
from rich.progress import track

from nosa_tune.api.loading import load
from nosa_tune.api.model import Model
from nosa_tune.api.options import parse_budget
from nosa_tune.api.prompts import Prompts
from nosa_tune.checkpoint.architecture import Architecture
from nosa_tune.checkpoint.families import was_trained_sparse
from nosa_tune.checkpoint.indexer import Indexer
from nosa_tune.checkpoint.source import PathLike, Source
from nosa_tune.checkpoint.vocabulary import Vocabulary
from nosa_tune.engine.fitting.evidence import LayerEvidence, Use, collect
from nosa_tune.engine.fitting.projection import Accuracy, accuracy_on, fit_projection
from nosa_tune.engine.fitting.quotations import with_quotations
from nosa_tune.errors import CheckpointError, InputError
from nosa_tune.kernel_templates.cache.view import BLOCK_TOKENS
from nosa_tune.kernel_templates.selection.budget import Budget
from nosa_tune.utils.arguments import parse_length
from nosa_tune.utils.drafts import replacing
from nosa_tune.utils.gpu import computing_on

USUAL_LENGTH = 32768  # tokens in a passage
MOST_SAMPLED = 2048  # tokens of one passage, whose scores are fitted or judged
MOST_SAMPLED_IN_ALL = 16384
Text = str | Sequence[int]
Item = TypeVar("Item")


def fit_indexer(
    model: PathLike,
    texts: str | Iterable[Text],
    *,
    out: PathLike,
    seqlen: int | str | None = None,
    budget: Budget | str | None = None,
    rope_theta: float | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    db: PathLike | None = None,
    revision: str | None = None,
) -> list[Accuracy]:
    """Fits SparDA's projections to a model, and writes a file that `load` takes as its `indexer`.

    The texts are joined, and cut into passages. The last passage is held out, and the result says
    how well each layer's forecasts do on it. The options that are not listed here are `load`'s.

    Args:
        texts: like those that the model is to read, each a string or a list of token ids.
        out: the file to write: safetensors if its name ends so, and otherwise a PyTorch file.
        seqlen: the most tokens in a passage. The default is 32K, or a shorter trained length.
        budget: replaces the checkpoint's own. The file makes it the default for `load`.
    """
    source = Source(os.fspath(model), rope_theta=rope_theta, revision=revision)
    path = Path(out).expanduser()
    _check_replaceable(path)
    shape, in_force = source.describe(parse_budget(budget), open_weights=True)
    if not in_force.tail:
        raise InputError(
            f"the budget {in_force} picks no block by query, so there is nothing to forecast"
        )
    longest = min(USUAL_LENGTH, shape.trained_length) if seqlen is None else parse_length(seqlen)
    passages = _passages(
        Vocabulary(source), texts, shape, _first_to_choose(shape, in_force), longest
    )

    with replacing(path) as draft:  # a place that cannot be written is refused before any work
        loaded = load(
            model,
            method="sparse",
            budget=in_force,
            rope_theta=rope_theta,
            device=device,
            dtype=dtype,
            db=db,
            revision=revision,
        )
        # A model that was trained sparse never learnt to attend beyond `sparse`'s picks.
        use = Use.SCORES if was_trained_sparse(source.config) else Use.SCORES_AND_ATTENTION
        with computing_on(loaded.device):
            indexer, accuracies = _fit(loaded, _read(loaded, passages, use))
        draft.write(indexer.as_bytes(path.suffix))
    return accuracies


def _check_replaceable(path: Path) -> None:
    """A slip of `out` must not cost the user a text, a model's weights or trained projections."""
    if not path.is_file() or not path.stat().st_size:
        return
    with suppress(CheckpointError):
        if Indexer.read(path).sketch is not None:
            return
    raise InputError(f"{path} exists and was not written by a fit, so it is not replaced")


def _first_to_choose(shape: Architecture, budget: Budget) -> int:
    """The first position that has more blocks before it than it attends to."""
    return max(budget.total * BLOCK_TOKENS, shape.dense_len)


def _passages(
    vocabulary: Vocabulary,
    texts: str | Iterable[Text],
    shape: Architecture,
    first_to_choose: int,
    longest: int,
) -> list[np.ndarray]:
    """Cuts the texts into at least two passages, all about as long.

    In each, at least a third of the tokens choose among blocks.
    """
    shortest = first_to_choose * 3 // 2
    if longest < shortest:
        raise InputError(
            f"this model chooses blocks from token {first_to_choose:,} on, "
            f"so a passage needs {shortest:,} tokens, "
            f"not {longest:,}; raise seqlen or lower the budget"
        )
    ids = _joined_ids(vocabulary, texts, shape.vocab)
    if len(ids) < 2 * shortest:
        raise InputError(
            f"the text is too short: it has {len(ids):,} tokens, "
            f"and this budget needs {2 * shortest:,}, "
            "half to fit and half to hold out"
        )

    count = min(max(math.ceil(len(ids) / longest), 2), len(ids) // shortest)
    first, *later = np.array_split(ids, count)
    # Each passage starts as any prompt would.
    opening = vocabulary.encode_document("")[:1] if vocabulary.tokenizer else []
    passages = [first, *(np.insert(passage, 0, opening) for passage in later)]
    return [passage[:longest] for passage in passages]


def _joined_ids(vocabulary: Vocabulary, texts: str | Iterable[Text], vocab: int) -> np.ndarray:
    if not isinstance(texts, Iterable):
        raise InputError(
            f"texts must be strings or lists of token ids, not a {type(texts).__name__}"
        )
    parts = [np.zeros(0, np.int64)]
    for text in [texts] if isinstance(texts, str) else texts:
        ids = vocabulary.encode_document(text) if isinstance(text, str) else text
        if not isinstance(ids, list) or ids:
            parts += Prompts.parse([ids], None, vocab).sequences
    return np.concatenate(parts)


def _read(model: Model, passages: list[np.ndarray], use: Use) -> list[LayerEvidence]:
    """Reads the last passage to hold it out, and the others for `use`."""
    shape = model.engine.shape
    evidence = [LayerEvidence.empty(shape, model.device) for _ in range(shape.layers)]
    rng = np.random.default_rng(0)
    for index, passage in _shown(list(enumerate(passages)), "Reading passages"):
        is_held_out = index == len(passages) - 1
        wanted = (
            MOST_SAMPLED
            if is_held_out
            else min(MOST_SAMPLED, math.ceil(MOST_SAMPLED_IN_ALL / len(passages)))
        )
        choosing = np.arange(_first_to_choose(shape, model.budget), len(passage))
        sampled = np.sort(rng.permutation(choosing)[:wanted])
        own_use = Use.HELD_OUT if is_held_out else use
        ids = with_quotations(passage, rng) if own_use is Use.SCORES_AND_ATTENTION else passage
        collect(model.runner, ids, sampled, evidence, own_use)
    return evidence


def _fit(model: Model, evidence: list[LayerEvidence]) -> tuple[Indexer, list[Accuracy]]:
    projections = []
    accuracies = []
    for layer in _shown(evidence, "Fitting layers"):
        projection = fit_projection(layer, model.budget).to(model.engine.dtype)
        accuracies.append(accuracy_on(layer.held_out[0], projection.float(), model.budget))
        projections.append(projection.cpu())
    return Indexer.of(projections, model.budget, model.engine.weights.sketch()), accuracies


def _shown(items: Sequence[Item], description: str) -> Iterable[Item]:
    return track(items, description, console=Console(stderr=True))
