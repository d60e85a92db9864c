"""Token ids in the forms that `prefill` takes, checked before any work is done."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from nosa_tune.errors import InputError
from nosa_tune.utils.arguments import as_list, check_count, to_python


@dataclass(frozen=True)
class Prompts:
    sequences: list[np.ndarray]
    left_padding: np.ndarray  # of each sequence in the input
    width: int | None  # the input's columns, if it was padded

    @classmethod
    def parse(cls, input_ids: Any, attention_mask: Any, vocab: int) -> "Prompts":
        if (
            isinstance(input_ids, str)
            or not hasattr(input_ids, "__len__")
            or getattr(input_ids, "ndim", 2) != 2
        ):
            raise InputError(
                "input_ids must be a [batch, length] tensor or a list of sequences of token ids"
            )
        sequences = _rows(input_ids, "input_ids")
        if not sequences:
            raise InputError("input_ids has no sequences")
        padding = np.zeros(len(sequences), np.int64)
        width = None
        if attention_mask is not None:
            width = len(sequences[0])
            sequences, padding = _without_padding(
                sequences, _rows(attention_mask, "attention_mask")
            )
        for index, ids in enumerate(sequences):
            _check_ids(ids, index, vocab)
        return cls([ids.astype(np.int64) for ids in sequences], padding, width)

    @property
    def counts(self) -> list[int]:
        return list(map(len, self.sequences))

    def kept_positions(self, logits_to_keep: int | Tensor) -> np.ndarray:
        """Finds the token that each row of logits is for, as [batch, kept]. Padding is -1."""
        counts = np.array(self.counts)[:, None]
        padding = self.left_padding[:, None]
        if getattr(logits_to_keep, "ndim", None) == 0:
            logits_to_keep = to_python(logits_to_keep)
        if not isinstance(logits_to_keep, int):
            [columns] = _rows([logits_to_keep], "logits_to_keep")
            if columns.dtype.kind not in "iu" or not len(columns):
                raise InputError(
                    "logits_to_keep must be a count or a 1-D tensor of integer positions"
                )
            positions = np.where(columns < 0, columns + (self.width or counts), columns) - padding
            bad = np.argwhere((positions < 0) | (positions >= counts))
            if len(bad):
                raise InputError(
                    f"logits_to_keep asks for position {columns[bad[0, 1]]}, "
                    f"where prompt {bad[0, 0]} has no token"
                )
            return positions
        if not 0 <= logits_to_keep <= counts.min():
            raise InputError(
                f"logits_to_keep is {logits_to_keep}, but the shortest prompt has {counts.min()} "
                "tokens"
            )
        if logits_to_keep:
            return counts + np.arange(-logits_to_keep, 0)
        positions = np.arange(self.width or counts.max()) - padding
        return np.where((positions >= 0) & (positions < counts), positions, -1)


def _without_padding(
    rows: list[np.ndarray], masks: list[np.ndarray]
) -> tuple[list[np.ndarray], np.ndarray]:
    """Returns each row's real tokens, and the padding on its left."""
    width = len(rows[0])
    if len(masks) != len(rows) or any(len(row) != width for row in (*masks, *rows)):
        raise InputError("attention_mask and input_ids must have the same [batch, length] shape")
    sequences = []
    left_padding = np.zeros(len(rows), np.int64)
    for index, mask in enumerate(masks):
        columns = np.flatnonzero(mask)
        if not np.isin(mask, (0, 1)).all() or (np.diff(columns) > 1).any():
            raise InputError(
                f"attention_mask row {index} must be one run of ones, with zeros only around it"
            )
        sequences.append(rows[index][columns])
        left_padding[index] = mask.argmax() if width else 0
    return sequences, left_padding


def _check_ids(ids: np.ndarray, prompt: int, vocab: int) -> None:
    if not len(ids):
        raise InputError(f"prompt {prompt} is empty")
    if ids.dtype.kind not in "iu":
        raise InputError(f"token ids must be integers, but prompt {prompt} holds {ids.dtype}")
    outside = ids[(ids < 0) | (ids >= vocab)]
    if len(outside):
        raise InputError(
            f"token id {outside[0]} in prompt {prompt} is outside the vocabulary of {vocab}"
        )


def parse_pairs(
    contexts: Any, continuations: Any, vocab: int
) -> tuple[list[np.ndarray], list[int]]:
    """Joins each context with its continuation, and gives the continuations' lengths."""
    firsts = Prompts.parse(contexts, None, vocab).sequences
    seconds = _rows(continuations, "continuations")
    if len(firsts) != len(seconds):
        raise InputError(f"there are {len(firsts)} contexts, but {len(seconds)} continuations")
    pairs = zip(firsts, seconds, strict=True)
    whole = [np.concatenate([first, second]) if len(second) else first for first, second in pairs]
    return Prompts.parse(whole, None, vocab).sequences, list(map(len, seconds))


def parse_stop_ids(ids: Any, vocab: int) -> frozenset[int]:
    stops = frozenset(check_count("a stop token", token, least=0) for token in as_list(ids))
    outside = [token for token in stops if token >= vocab]
    if outside:
        raise InputError(f"the stop token {outside[0]} is outside the vocabulary of {vocab}")
    return stops


def _rows(batch: Any, name: str) -> list[np.ndarray]:
    try:
        rows = [np.asarray(row.cpu() if isinstance(row, Tensor) else row) for row in batch]
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must hold integers: {error}") from None
    if any(row.ndim != 1 for row in rows):
        hint = "; wrap a single prompt in a list" if name == "input_ids" else ""
        raise InputError(f"{name} has the wrong number of dimensions{hint}")
    return rows
