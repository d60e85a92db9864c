"""What is behind a cache."""

from dataclasses import dataclass, field
from itertools import zip_longest

import numpy as np
from torch import Tensor

from nosa_tune.kernel_templates.cache.view import BLOCK_TOKENS
from nosa_tune.kernel_templates.selection.threshold import QUESTION_TOKENS
from nosa_tune.kv_cache.storage import Storage


@dataclass(eq=False)
class Contents:
    """Each sequence's tokens, and a storage that has read the first `storage.lengths` of them.

    The tokens are what a cache holds. Any that the storage lacks are read at the start of the next
    call.
    """

    ids: list[np.ndarray]
    storage: Storage
    logits: Tensor | None = None  # [batch, vocab] after the last tokens, if they are known
    # The tokens of a generation that is under way, which are not yet in `ids`.
    drawn: list[list[int]] = field(default_factory=list)
    # By sequence: the positions of each prefill in which later tokens had a say in the keys of
    # earlier ones.
    joint_reads: dict[int, list[range]] = field(default_factory=dict)

    @property
    def lengths(self) -> list[int]:
        return [
            len(ids) + len(more) for ids, more in zip_longest(self.ids, self.drawn, fillvalue=())
        ]

    def hold(self, ids: list[np.ndarray]) -> None:
        """Takes these tokens in place of its own. The storage keeps what the two have in common."""
        common = list(map(_common_prefix, self.ids, ids))
        is_unchanged = common == self.lengths == [len(sequence) for sequence in ids]
        if not is_unchanged:
            self.logits = None
        self.ids = ids
        # The keys of a sequence that is cut back must be those of its new length.
        limits = [
            self._untouched_by_later_tokens(sequence, length)
            for sequence, length in enumerate(common)
        ]
        self.storage.rewind(limits, list(map(min, self.storage.lengths, common)))

    def note_read(self, sequence: int, positions: range, *, is_joint: bool) -> None:
        """Records a prefill, which replaces whatever was read from its start on.

        If it starts inside another, it completes that one.
        """
        reads = [
            read for read in self.joint_reads.get(sequence, []) if read.start < positions.start
        ]
        if reads and positions.start < reads[-1].stop:
            reads[-1] = range(reads[-1].start, positions.stop)
        elif is_joint:
            reads.append(positions)
        self.joint_reads[sequence] = reads

    def _untouched_by_later_tokens(self, sequence: int, length: int) -> int:
        """Counts the first tokens, up to `length`, whose keys no later token had a say in."""
        for read in self.joint_reads.get(sequence, []):
            if read.start < length < read.stop:
                return max(read.start, (length - QUESTION_TOKENS) // BLOCK_TOKENS * BLOCK_TOKENS)
        return length

    def select(self, sequences: list[int], capacities: list[int]) -> "Contents":
        """Copies each of these sequences, into so many blocks."""
        logits = None if self.logits is None else self.logits[sequences]
        ids = [self.ids[index] for index in sequences]
        joint_reads = {
            target: self.joint_reads.get(source, []) for target, source in enumerate(sequences)
        }
        return Contents(
            ids, self.storage.select(sequences, capacities), logits, joint_reads=joint_reads
        )


def _common_prefix(ours: np.ndarray, theirs: np.ndarray) -> int:
    shorter = min(len(ours), len(theirs))
    differences = np.flatnonzero(ours[:shorter] != theirs[:shorter])
    return int(differences[0]) if len(differences) else shorter
