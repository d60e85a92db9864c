"""How likely the model finds given tokens.

It keeps no cache, and never holds all the logits at once.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from nosa_tune.engine.engine import LOGIT_ROWS, Take
from nosa_tune.engine.memory import Need
from nosa_tune.engine.runner import Runner
from nosa_tune.engine.wave import split_into_waves
from nosa_tune.kernel_templates.cache.batch import upload
from nosa_tune.utils.gpu import computing_on


def score(
    runner: Runner, sequences: Sequence[np.ndarray], scored: Sequence[int]
) -> list[tuple[Tensor, Tensor]]:
    """For each sequence's last `scored` tokens: their log-probabilities, and whether each was the
    likeliest.
    """
    waves = (slice(wave.start, wave.stop) for wave in split_into_waves(list(map(len, sequences))))
    return [one for wave in waves for one in _score(runner, sequences[wave], scored[wave])]


def _score(
    runner: Runner, sequences: Sequence[np.ndarray], scored: Sequence[int]
) -> list[tuple[Tensor, Tensor]]:
    engine = runner.engine
    targets = np.zeros((len(sequences), max(scored) + 1), np.int64)
    for row, ids, count in zip(targets, sequences, scored, strict=True):
        row[:count] = ids[len(ids) - count :]
    with computing_on(engine.device):
        wanted = upload(targets.ravel(), engine.device)
        logprobs, likeliest = (
            torch.zeros_like(wanted, dtype=kind) for kind in (torch.float32, torch.bool)
        )

    def note(rows: Tensor, logits: Tensor) -> None:
        logprobs[rows] = logits.gather(1, wanted[rows, None])[:, 0] - logits.logsumexp(1)
        likeliest[rows] = logits.argmax(1) == wanted[rows]

    predict(runner, sequences, scored, note)
    if not logprobs.isfinite().all():
        raise engine.weights.not_finite()
    rows = zip(logprobs.view(targets.shape), likeliest.view(targets.shape), scored, strict=True)
    return [(ours[:count], top[:count]) for ours, top, count in rows]


def predict(
    runner: Runner, sequences: Sequence[np.ndarray], counts: Sequence[int], take: Take
) -> None:
    """Gives `take` the logits for each sequence's last so many tokens, none of which has a say in
    its own.

    Its indices are into [batch, most + 1]. The last column is spare: every sequence needs a row in
    the last layer.
    """
    engine = runner.engine
    lengths = np.array(list(map(len, sequences)))
    contexts = lengths - counts
    nth = np.arange(max(counts) + 1)
    positions = np.where(nth < np.array(counts)[:, None], contexts[:, None] - 1 + nth, -1)
    passes = [(engine, np.maximum(lengths - 1, 1))]
    if then := engine.method.for_continuations:
        passes = [(engine, contexts), (replace(engine, method=then), passes[0][1])]
    storage = engine.new_storage([0] * len(sequences))
    for reader, stops in passes:
        storage.rewind((stops - 1).tolist(), stops.tolist())
        starts = np.array(storage.lengths)
        unread = [
            ids[start:stop] for ids, start, stop in zip(sequences, starts, stops, strict=True)
        ]
        kept = np.where(positions < stops[:, None], positions - starts[:, None], -1)
        sizes = list(map(len, unread))
        kept[:, -1], positions = 0, np.where(kept < 0, positions, -1)
        plan = runner.prefill_plan(
            len(sizes), max(sizes), int(stops.max()) - max(sizes), reader.method
        )
        Need.of_prefill(
            engine.shape, storage, reader.method.schedule, plan, sizes, 3 * LOGIT_ROWS
        ).check(engine.device)
        with runner.watching(plan, sizes, method=reader.method) as watch:
            reader.read(watch.kernels, storage, unread, kept, take, watch)
