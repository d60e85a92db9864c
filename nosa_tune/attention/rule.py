"""Selection rules from outside the package."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from nosa_tune.attention.backend import Context
from nosa_tune.attention.scorers import Score, Scorer
from nosa_tune.dispatch.schedule import Templates
from nosa_tune.errors import InputError
from nosa_tune.kernel_templates.cache.batch import Batch
from nosa_tune.kernel_templates.cache.view import BLOCK_TOKENS, KVView, blocks_for
from nosa_tune.kernel_templates.decode.step import Step
from nosa_tune.kernel_templates.selection.block_scores import scores_shape
from nosa_tune.kernel_templates.template import template_of
from nosa_tune.kernel_templates.workload import Phase
from nosa_tune.utils.arguments import import_named
from nosa_tune.utils.fingerprint import digest, fingerprint

SCORED_TOKENS = 512  # at a time, which bounds whatever a rule makes for each token and block


class Rule:
    """Scores blocks of 64 keys for queries, in prefill and decode alike.

    A token attends to those that score highest.

    The first axis of every tensor runs over cases that have nothing to do with each other, such as
    the KV heads. Neither method may wait for the GPU, since decode runs in a CUDA graph.
    """

    def summarise(self, keys: Tensor) -> Tensor:
        """Blocks' keys [n, 64, head_dim], after RoPE -> what the cache keeps of them, [n, ...]."""
        raise NotImplementedError

    def score(self, q: Tensor, summaries: Tensor) -> Tensor:
        """q [n, tokens, group, head_dim] and summaries [n, blocks, ...] -> [n, tokens, blocks].

        Blocks that a token cannot pick are among them, and may hold anything. So a score must
        depend on its own block alone. In place of this method, `score` may be a `Template` class
        with these arguments, which is then tuned.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class RuleScorer(Scorer):
    rule: Rule

    @classmethod
    def named(cls, name: str) -> "RuleScorer":
        if not isinstance(rule := import_named(name, Rule), Rule):
            raise InputError(f"{name} is not a nosa_tune.Rule")
        scorer = cls(rule)
        try:  # on the `meta` device, which also catches whatever would wait for the GPU
            summaries = (one := scorer.summary(64, torch.bfloat16)).expand(3, 5, *one.shape)
            shape = scorer.plain_score(
                summaries.new_empty(3, 7, 2, 64, dtype=torch.bfloat16), summaries
            ).shape
        except Exception as error:
            raise InputError(f"the rule {name} fails on a small example: {error!r}") from error
        if shape != (3, 7, 5):
            raise InputError(
                f"the rule {name} must give scores of [n, tokens, blocks] = [3, 7, 5], "
                f"not {list(shape)}"
            )
        return scorer

    @property
    def plain_score(self) -> Callable[[Tensor, Tensor], Tensor]:
        """The rule's own method, or its template's reference."""
        return next(
            (template_of(kind).reference for kind in self.templates("prefill")), self.rule.score
        )

    def behaviour(self, group: int, head_dim: int, dtype: torch.dtype, device: torch.device) -> str:
        """A digest of its scoring code, and of its results on seeded inputs, which show any tensors
        that it uses.
        """
        seeded = torch.Generator().manual_seed(0)
        keys = torch.randn(16, BLOCK_TOKENS, head_dim, generator=seeded).to(device, dtype)
        q = torch.randn(1, 16, group, head_dim, generator=seeded).to(device, dtype)
        summaries = self.rule.summarise(keys)
        score = self.plain_score
        scores = score(q, summaries[None].contiguous())
        code = fingerprint(getattr(score, "__func__", score), self.rule)
        return digest([code, str(summaries.tolist()), str(scores.tolist())])

    def templates(self, phase: Phase) -> Templates:
        return (score,) if isinstance(score := cast(Any, self.rule).score, type) else ()

    def summary(self, head_dim: int, dtype: torch.dtype) -> Tensor:
        return self.rule.summarise(
            torch.empty(1, BLOCK_TOKENS, head_dim, dtype=dtype, device="meta")
        )[0]

    def summarise(self, kv: KVView, keys: Callable[[], tuple[Tensor, Tensor]]) -> None:
        homes, blocks = keys()
        if len(homes):
            kv.kept()[homes] = self.rule.summarise(blocks.flatten(0, 1)).unflatten(
                0, blocks.shape[:2]
            )

    def for_prefill(self, context: Context) -> Score:
        kv = context.kv
        summaries = kv.kept().transpose(0, 1).index_select(1, kv.block_table)

        def score(q: Tensor, span: Batch) -> Tensor:
            scores = q.new_empty(scores_shape(kv.heads, span), dtype=torch.float32)
            for part_rows, part in span.split(SCORED_TOKENS):
                for rows, piece in part:
                    if (blocks := blocks_for(piece.stop)) > context.kernels.budget.total:
                        grouped = q[part_rows][rows].unflatten(1, (kv.heads, -1)).transpose(0, 1)
                        scored = self._score(
                            context, grouped, summaries[:, piece.first_entry :][:, :blocks]
                        )
                        scores[part_rows][rows, :, :blocks] = scored.transpose(0, 1)
            return scores

        return score

    def step(self, context: Context, q: Tensor, step: Step) -> Tensor:
        kv = context.kv
        block = torch.arange(step.blocks, device=q.device)
        homes = kv.block_table[
            step.first_entries[:, None] + block.minimum(step.positions[:, None] // BLOCK_TOKENS)
        ]
        grouped = q.view(len(q) * kv.heads, 1, -1, kv.head_dim)
        scores = self._score(context, grouped, kv.kept()[homes].transpose(1, 2).flatten(0, 1))
        return scores.float().reshape(len(q), kv.heads, step.blocks).contiguous()

    def _score(self, context: Context, q: Tensor, summaries: Tensor) -> Tensor:
        score = next(
            (context.kernels.functions[kind.name] for kind in self.templates("prefill")),
            self.rule.score,
        )
        return score(q.contiguous(), summaries.contiguous())
