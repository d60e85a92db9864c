"""Selection rules from outside the package."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from nosa_tune.attention.backend import Context
from nosa_tune.attention.scorers import NewBlocks, Score, Scorer
from nosa_tune.dispatch.schedule import Templates
from nosa_tune.errors import InputError
from nosa_tune.kernel_templates.cache.batch import Batch
from nosa_tune.kernel_templates.cache.view import BLOCK_TOKENS, KVView, blocks_for
from nosa_tune.kernel_templates.decode.step import Step
from nosa_tune.kernel_templates.selection.block_scores import scores_shape
from nosa_tune.kernel_templates.template import Template, template_of
from nosa_tune.utils.arguments import import_named
from nosa_tune.utils.fingerprint import digest, fingerprint

SCORED_TOKENS = 512  # at a time, which bounds whatever a rule makes for each token and block


class Rule:
    """Scores blocks of 64 keys for queries. A token attends to those that score highest.

    The first axis of every tensor runs over cases that have nothing to do with each other, such as
    the KV heads. A rule serves prefill and decode alike. Neither method may wait for the GPU, since
    decode runs in a CUDA graph.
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
        """Imports a rule, and tries it on a small example."""
        rule = import_named(name, Rule)
        if not isinstance(rule, Rule):
            raise InputError(f"{name} is not a nosa_tune.Rule")
        scorer = cls(rule)
        try:  # on the `meta` device, which also catches whatever would wait for the GPU
            summary = scorer.summary(64, torch.bfloat16)
            summaries = summary.expand(3, 5, *summary.shape)
            q = summaries.new_empty(3, 7, 2, 64, dtype=torch.bfloat16)
            shape = scorer.reference_score(q, summaries).shape
        except Exception as error:
            raise InputError(f"the rule {name} fails on a small example: {error!r}") from error
        if shape != (3, 7, 5):
            raise InputError(
                f"the rule {name} must give scores of [n, tokens, blocks] = [3, 7, 5], "
                f"not {list(shape)}"
            )
        return scorer

    @property
    def template(self) -> type[Template] | None:
        """The rule's `score`, if that is a template and not a method."""
        score = cast(Any, self.rule).score
        return score if isinstance(score, type) else None

    @property
    def reference_score(self) -> Callable[[Tensor, Tensor], Tensor]:
        """The rule's own method, or its template's reference."""
        return template_of(self.template).reference if self.template else self.rule.score

    def behaviour(self, group: int, head_dim: int, dtype: torch.dtype, device: torch.device) -> str:
        """Digests its scoring code, and its results on seeded inputs, which show its tensors."""
        seeded = torch.Generator().manual_seed(0)
        keys = torch.randn(16, BLOCK_TOKENS, head_dim, generator=seeded).to(device, dtype)
        q = torch.randn(1, 16, group, head_dim, generator=seeded).to(device, dtype)
        summaries = self.rule.summarise(keys)
        score = self.reference_score
        scores = score(q, summaries[None].contiguous())
        code = fingerprint(getattr(score, "__func__", score), self.rule)
        return digest([code, str(summaries.tolist()), str(scores.tolist())])

    def prefill_templates(self) -> Templates:
        return (self.template,) if self.template else ()

    def step_templates(self) -> Templates:
        return self.prefill_templates()

    def summary(self, head_dim: int, dtype: torch.dtype) -> Tensor:
        keys = torch.empty(1, BLOCK_TOKENS, head_dim, dtype=dtype, device="meta")
        return self.rule.summarise(keys)[0]

    def summarise(self, kv: KVView, new_blocks: NewBlocks) -> None:
        physical_blocks, keys = new_blocks()
        if len(physical_blocks):
            summaries = self.rule.summarise(keys.flatten(0, 1))
            kv.required_summaries()[physical_blocks] = summaries.unflatten(0, keys.shape[:2])

    def for_prefill(self, context: Context) -> Score:
        kv = context.kv
        summaries = kv.required_summaries().transpose(0, 1).index_select(1, kv.block_table)

        def score(q: Tensor, span: Batch) -> Tensor:
            scores = q.new_empty(scores_shape(kv.heads, span), dtype=torch.float32)
            for part_rows, part in span.split(SCORED_TOKENS):
                for rows, piece in part:
                    blocks = blocks_for(piece.stop)
                    if blocks <= context.kernels.budget.total:
                        continue
                    grouped = q[part_rows][rows].unflatten(1, (kv.heads, -1)).transpose(0, 1)
                    seen = summaries[:, piece.first_entry :][:, :blocks]
                    scores[part_rows][rows, :, :blocks] = self._score(
                        context, grouped, seen
                    ).transpose(0, 1)
            return scores

        return score

    def step(self, context: Context, q: Tensor, step: Step) -> Tensor:
        kv = context.kv
        block = torch.arange(step.blocks, device=q.device)
        block = block.minimum(step.positions[:, None] // BLOCK_TOKENS)  # [batch, blocks]
        physical_blocks = kv.block_table[step.first_entries[:, None] + block]
        grouped = q.view(len(q) * kv.heads, 1, -1, kv.head_dim)
        summaries = kv.required_summaries()[physical_blocks].transpose(1, 2).flatten(0, 1)
        scores = self._score(context, grouped, summaries)
        return scores.float().reshape(len(q), kv.heads, step.blocks).contiguous()

    def _score(self, context: Context, q: Tensor, summaries: Tensor) -> Tensor:
        score = context.kernels.functions[self.template.name] if self.template else self.rule.score
        return score(q.contiguous(), summaries.contiguous())
