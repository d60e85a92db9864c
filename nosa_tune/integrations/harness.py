"""A back end of lm-evaluation-harness, named `nosa_tune`.

python -m nosa_tune.integrations.harness --model nosa_tune --model_args pretrained=NAME ...
"""

import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from nosa_tune.api.loading import load
from nosa_tune.api.prompts import parse_pairs
from nosa_tune.engine.scoring import score
from nosa_tune.errors import InputError

SAMPLING_SETTINGS = ("temperature", "top_p", "top_k")
# transformers' settings that nosa-tune does not have, at the values at which they do nothing.
NEUTRAL_VALUES = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "min_p": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
}


@register_model("nosa_tune")
class NosaTuneLM(TemplateLM):
    """A model as the harness calls it.

    The named arguments are those of its `hf` back end, and the others go to `nosa_tune.load`.
    Commas separate the harness's arguments, so a budget is written 32/2/8/1. No checkpoint's code
    ever runs, whatever `trust_remote_code` says.
    """

    def __init__(
        self,
        pretrained: str,
        batch_size: int | str = 1,
        max_length: int | None = None,
        max_batch_size: int | None = None,
        trust_remote_code: bool = False,
        add_bos_token: bool | None = None,
        enable_thinking: bool | None = None,
        chat_template_args: Mapping[str, Any] | None = None,
        think_end_token: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        unknown = options.keys() - inspect.signature(load).parameters.keys()
        if unknown:
            raise InputError(f"the nosa_tune back end has no argument {min(unknown)}")
        if not isinstance(think_end_token, str | None):
            raise InputError("think_end_token must be text, such as </think>")
        if isinstance(options.get("budget"), str):
            options["budget"] = options["budget"].replace("/", ",")
        if options.get("dtype") == "auto":
            del options["dtype"]
        # The harness's default.
        # cuda:0 is the harness's default, also where there is no GPU.
        if options.get("device") == "cuda:0" and not torch.cuda.is_available():
            del options["device"]
        self.model = load(pretrained, **options)
        self.batch_size = int(batch_size) if str(batch_size).isdigit() else 1
        self.max_length = max_length or self.model.engine.shape.trained_length
        self._add_bos_token = add_bos_token
        self._think_end = think_end_token
        self._variables = {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        self._variables |= chat_template_args or {}

    @property
    def eot_token_id(self) -> int:
        end = getattr(self.model.vocabulary.pretrained, "eos_token_id", None)
        return self.model.source.stop_ids()[0] if end is None else end

    @property
    def prefix_token_id(self) -> int:
        start = getattr(self.model.vocabulary.pretrained, "bos_token_id", None)
        return self.eot_token_id if start is None else start

    @property
    def tokenizer_name(self) -> str:
        return self.model.name.replace("/", "__")

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **others: Any
    ) -> list[int]:
        framed = self._add_bos_token if add_special_tokens is None else add_special_tokens
        ids = self.model.vocabulary.encode(string, add_special_tokens=framed is not False)
        if self._add_bos_token and add_special_tokens is None and ids[:1] != [self.prefix_token_id]:
            ids.insert(0, self.prefix_token_id)
        has_two_starts = ids[:2] == [self.prefix_token_id] * 2
        # A chat template has put one there already.
        return ids[1:] if has_two_starts else ids

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        continues = not add_generation_prompt
        return self.model.vocabulary.render(
            chat_history, continue_final_message=continues, **self._variables
        )

    def _loglikelihood_tokens(
        self, requests: Sequence[Any], **others: Any
    ) -> list[tuple[float, bool]]:
        results = []
        for batch in self._batches(requests):
            contexts = []
            continuations = []
            for _, context, continuation in batch:
                room = max(self.max_length + 1 - len(continuation), 1)
                contexts.append(context[-room:])
                continuations.append(continuation)
            pairs = parse_pairs(contexts, continuations, self.model.engine.shape.vocab)
            for logprobs, is_greedy in score(self.model.runner, *pairs):
                results.append((logprobs.sum().item(), bool(is_greedy.all())))
        return results

    def loglikelihood_rolling(
        self, requests: Sequence[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        if self.model.engine.method.for_continuations:
            raise InputError(
                f"{self.model.method} has no rolling perplexity of its own: "
                "it reads every scored token densely, so "
                "the figure would be dense's. `nosa-tune quality` measures the text that follows "
                "a long context."
            )

        def total(text: str) -> float:
            windows = get_rolling_token_windows(
                self.tok_encode(text), self.prefix_token_id, self.max_length, 1
            )
            pairs = [(None, *make_disjoint_window(window)) for window in windows]
            return sum(logprob for logprob, _ in self._loglikelihood_tokens(pairs))

        return [total(request.args[0]) for request in requests]

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        answers = []
        for given, alike in itertools.groupby(requests, lambda request: request.args[1]):
            options = self._options(given)
            room = self.max_length - options["max_new_tokens"]
            if room < 1:
                raise InputError(f"max_gen_toks must be below the model's {self.max_length} tokens")
            for batch in self._batches(list(alike)):
                texts = [""] * len(batch)
                prompts = [self.tok_encode(request.args[0])[-room:] for request in batch]
                for token in self.model.stream(prompts, **options):
                    texts[token.sequence] += token.text
                answers += [
                    postprocess_generated_text(text, options["stop"], self._think_end)
                    for text in texts
                ]
        return answers

    def _options(self, given: Mapping[str, Any]) -> Any:
        """Turns a task's `generation_kwargs` into our options.

        The checkpoint's own settings fill them up, as in transformers.
        """
        settings: dict[str, Any] = dict(normalize_gen_kwargs(dict(given)))
        options = {
            "max_new_tokens": settings.pop("max_gen_toks"),
            "stop": list(filter(None, settings.pop("until"))),
        }
        sampling = {name: settings.pop(name) for name in SAMPLING_SETTINGS if name in settings}
        if sampling.get("top_k") in (0, -1):
            sampling["top_k"] = None
        if settings.pop("do_sample"):
            options |= {"temperature": 1.0} | sampling
        else:
            options["temperature"] = 0.0
        options |= {
            name: settings.pop(name) for name in ("repetition_penalty", "seed") if name in settings
        }
        for name, value in settings.items():
            if value not in (None, NEUTRAL_VALUES.get(name)):
                raise InputError(f"the nosa_tune back end cannot apply {name}={value!r}")
        return self.model.as_the_checkpoint_answers(options)

    def _batches(self, items: Sequence[Any]) -> Iterator[Sequence[Any]]:
        return (
            items[start : start + self.batch_size]
            for start in range(0, len(items), self.batch_size)
        )


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
