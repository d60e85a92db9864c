"""A back end of lm-evaluation-harness, named `nosa_tune`.

python -m nosa_tune.integrations.harness --model nosa_tune --model_args pretrained=NAME,method=sparse --tasks ...
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from nosa_tune.checkpoint.source import Source
from nosa_tune.errors import InputError
from nosa_tune.runtime.loading import load
from nosa_tune.runtime.prompts import parse_pairs


@register_model("nosa_tune")
class NosaTuneLM(TemplateLM):
    """Other arguments are `nosa_tune.load`'s. Commas separate the harness's, so a budget is written 32/2/8/1."""

    def __init__(
        self, pretrained: str, batch_size: int | str = 1, max_length: int | None = None,
        max_batch_size: int | None = None, **options: Any,
    ) -> None:  # fmt: skip
        super().__init__()
        if isinstance(options.get("budget"), str):
            options["budget"] = options["budget"].replace("/", ",")
        self.model, self.batch_size = load(pretrained, **options), int(batch_size) if str(batch_size).isdigit() else 1
        self.max_length = max_length or self.model.engine.shape.trained_length
        self._ends = Source(self.model.name, revision=options.get("revision")).stop_ids()

    @property
    def eot_token_id(self) -> int:
        return self._ends[0]

    @property
    def prefix_token_id(self) -> int:
        start = self.model.vocabulary.special_id("bos_token")
        return self.eot_token_id if start is None else start

    @property
    def tokenizer_name(self) -> str:
        return self.model.name.replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **others: Any) -> list[int]:
        ids = self.model.vocabulary.encode(string, add_special_tokens=add_special_tokens is not False)
        return ids[1:] if ids[:2] == [self.prefix_token_id] * 2 else ids  # a chat template has put one there already

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        if (template := self.model.vocabulary.chat_template) is None:
            raise InputError(f"{self.model.name} has no chat template")
        if add_generation_prompt:
            return template.render(chat_history)
        return template.render(chat_history[:-1]) + chat_history[-1]["content"]

    def _loglikelihood_tokens(self, requests: Sequence[Any], **others: Any) -> list[tuple[float, bool]]:
        results = []
        for batch in self._batches(requests):
            contexts = [
                context[-max(self.max_length + 1 - len(continuation), 1) :] for _, context, continuation in batch
            ]
            pairs = parse_pairs(contexts, [continuation for *_, continuation in batch], self.model.engine.shape.vocab)
            results += [(logprobs.sum().item(), bool(top.all())) for logprobs, top in self.model.runner.score(*pairs)]
        return results

    def loglikelihood_rolling(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[float]:
        def total(text: str) -> float:
            windows = get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self.max_length, 1)
            return sum(
                one for one, _ in self._loglikelihood_tokens([(None, *make_disjoint_window(w)) for w in windows])
            )

        return [total(request.args[0]) for request in requests]

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        answers = []
        for given, alike in itertools.groupby(requests, lambda request: request.args[1]):
            settings: Any = normalize_gen_kwargs(given)
            drawing = ("temperature", "top_p", "top_k") if settings["do_sample"] else ()
            options = {name: settings[name] for name in drawing if name in settings}
            most, stops = settings["max_gen_toks"], list(filter(None, settings["until"]))
            for batch in self._batches(list(alike)):
                prompts = [self.tok_encode(request.args[0])[-max(self.max_length - most, 1) :] for request in batch]
                texts = [""] * len(batch)
                for token in self.model.stream(prompts, max_new_tokens=most, stop=stops, **options):
                    texts[token.sequence] += token.text
                answers += texts
        return answers

    def _batches(self, items: Sequence[Any]) -> Iterator[Sequence[Any]]:
        return (items[start : start + self.batch_size] for start in range(0, len(items), self.batch_size))


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
