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
    """Scores each sequence's last `scored` tokens.

    It returns their log-probabilities, and whether each was the likeliest.
    """
    results = []
    for wave in split_into_waves([len(ids) for ids in sequences]):
        part = slice(wave.start, wave.stop)
        results += _score(runner, sequences[part], scored[part])
    return results


def _score(
    runner: Runner, sequences: Sequence[np.ndarray], scored: Sequence[int]
) -> list[tuple[Tensor, Tensor]]:
    engine = runner.engine
    targets = np.zeros((len(sequences), max(scored) + 1), np.int64)
    for row, ids, count in zip(targets, sequences, scored, strict=True):
        row[:count] = ids[len(ids) - count :]
    with computing_on(engine.device):
        wanted = upload(targets.ravel(), engine.device)
        logprobs = torch.zeros_like(wanted, dtype=torch.float32)
        likeliest = torch.zeros_like(wanted, dtype=torch.bool)

    def note(rows: Tensor, logits: Tensor) -> None:
        logprobs[rows] = logits.gather(1, wanted[rows, None])[:, 0] - logits.logsumexp(1)
        likeliest[rows] = logits.argmax(1) == wanted[rows]

    predict(runner, sequences, scored, note)
    if not logprobs.isfinite().all():
        raise engine.weights.not_finite()
    rows = zip(logprobs.view(targets.shape), likeliest.view(targets.shape), scored, strict=True)
    return [
        (row_logprobs[:count], row_likeliest[:count]) for row_logprobs, row_likeliest, count in rows
    ]


def predict(
    runner: Runner, sequences: Sequence[np.ndarray], counts: Sequence[int], take: Take
) -> None:
    """Gives `take` the logits that predict each sequence's last `counts` tokens.

    No token has a say in its own. The indices are into [batch, most + 1]. The last column is spare,
    since every sequence needs a row in the last layer.
    """
    engine = runner.engine
    lengths = np.array(list(map(len, sequences)))
    contexts = lengths - counts
    column = np.arange(max(counts) + 1)
    is_wanted = column < np.array(counts)[:, None]
    positions = np.where(is_wanted, contexts[:, None] - 1 + column, -1)  # [batch, most + 1]

    # Each pass is an engine, and the lengths that it reads up to.
    ends = np.maximum(lengths - 1, 1)
    passes = [(engine, ends)]
    if engine.method.for_continuations:
        continuing = replace(engine, method=engine.method.for_continuations)
        passes = [(engine, contexts), (continuing, ends)]
    storage = engine.new_storage([0] * len(sequences))
    for reader, stops in passes:
        storage.rewind((stops - 1).tolist(), stops.tolist())
        starts = np.array(storage.lengths)
        unread = [
            ids[start:stop] for ids, start, stop in zip(sequences, starts, stops, strict=True)
        ]
        kept = np.where(positions < stops[:, None], positions - starts[:, None], -1)
        sizes = list(map(len, unread))
        positions = np.where(kept < 0, positions, -1)  # those that are left for the next pass
        kept[:, -1] = 0

        plan = runner.prefill_plan(
            batch=len(sizes),
            queries=max(sizes),
            cached=int(stops.max()) - max(sizes),
            method=reader.method,
        )
        need = Need.of_prefill(
            shape=engine.shape,
            storage=storage,
            schedule=reader.method.schedule,
            plan=plan,
            counts=sizes,
            logit_rows=3 * LOGIT_ROWS,
        )
        need.check(engine.device)
        with runner.prefill_kernels(plan, sizes, method=reader.method) as layer_kernels:
            reader.read(layer_kernels.kernels, storage, unread, kept, take, layer_kernels)
