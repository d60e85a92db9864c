"""The model: its public calls, each of which checks its arguments and hands them to the runner."""

import math
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar, Unpack, cast, overload

import numpy as np
from tokenizers import Tokenizer
from torch import Tensor

from nosa_tune.api.cache import Cache
from nosa_tune.api.generating import GenerationOptions, request_for, with_checkpoints_sampling
from nosa_tune.api.prompts import Prompts, parse_pairs
from nosa_tune.checkpoint.source import RANDOM_NOTE, PathLike, Source
from nosa_tune.checkpoint.text_stream import TextStream
from nosa_tune.checkpoint.vocabulary import Messages, Vocabulary
from nosa_tune.dispatch.dispatcher import Dispatcher
from nosa_tune.dispatch.plan import Plan
from nosa_tune.engine import scoring
from nosa_tune.engine.engine import Engine
from nosa_tune.engine.memory import check_cache_fits
from nosa_tune.engine.request import Request, Token
from nosa_tune.engine.runner import Runner, joined
from nosa_tune.errors import InputError
from nosa_tune.kernel_templates.cache.view import blocks_for
from nosa_tune.kv_cache.contents import Contents
from nosa_tune.kv_cache.file import read_cache
from nosa_tune.utils.arguments import check_count, check_length
from nosa_tune.utils.gpu import computing_on

CHAT_TOKENS = 512  # the most in an answer, by default
OnToken = Callable[[int, int], object]  # hears a sequence's index and its new token
# Makes each whole prompt, from the tokens that a cache holds.
MakePrompts = Callable[[list[np.ndarray]], list[np.ndarray]]
Value = TypeVar("Value")
TokenIds = Tensor | np.ndarray | Sequence[Sequence[int] | Tensor | np.ndarray]


@dataclass(frozen=True)
class PrefillOutput:
    logits: Tensor  # [batch, kept, vocab] float32
    cache: Cache
    plan: Plan = field(repr=False)
    random_weights: bool
    quantization: str | None = None
    density: float = 1.0  # the share of their earlier blocks that the tokens attended to


class _Setting(Generic[Value]):
    """One of `load`'s options, which is fixed from then on."""

    def __init__(self, read: Callable[[Engine], Value]) -> None:
        self._read = read

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, model: "Model", owner: type) -> Value:
        return self._read(model.engine) if model else self  # type: ignore[return-value]

    def __set__(self, model: "Model", value: Value) -> None:
        raise InputError(
            f"a model's {self._name} cannot change; load it again with {self._name}={value!r}"
        )


class Model:
    """A loaded model. `nosa_tune.load` makes one."""

    def __init__(
        self,
        name: str,
        engine: Engine,
        dispatcher: Dispatcher,
        *,
        strict: bool,
        random_weights: bool,
        warn_above: float = math.inf,
        source: Source | None = None,
    ) -> None:
        self.name = name
        self.random_weights = random_weights
        self._warn_above = warn_above
        # These are for nosa-tune's other packages, and are not public.
        self.engine = engine
        self.runner = Runner(engine, dispatcher, strict=strict)
        self.source = source or Source(name)
        self.vocabulary = Vocabulary(self.source)

    method = _Setting(lambda engine: engine.method.name)
    offload = _Setting(lambda engine: engine.offload)
    budget = _Setting(lambda engine: engine.budget)
    threshold = _Setting(lambda engine: engine.method.backend.threshold)
    device = _Setting(lambda engine: engine.device)
    quantization = _Setting(lambda engine: engine.shape.quantization or None)
    attention_bits = _Setting(lambda engine: engine.shape.attention_bits)
    dtype = _Setting(lambda engine: engine.dtype)

    @property
    def tokenizer(self) -> Tokenizer | None:
        """The checkpoint's `tokenizer.json`. A preset has none."""
        return self.vocabulary.tokenizer

    def prefill(
        self,
        input_ids: TokenIds,
        *,
        attention_mask: Tensor | None = None,
        cache: Cache | None = None,
        logits_to_keep: int | Tensor = 1,
    ) -> PrefillOutput:
        """Reads the prompts, or with `cache` their new tokens, and returns logits and the cache.

        `input_ids` is a [batch, length] tensor, padded on either side if it has an
        `attention_mask`, or a list of sequences of any lengths. `logits_to_keep` is a count of last
        tokens, 0 for all, or a 1-D tensor of positions. The cache is updated in place, and left as
        it was on an error.
        """
        prompts = Prompts.parse(input_ids, attention_mask, self.engine.shape.vocab)
        kept = prompts.kept_positions(logits_to_keep)
        cache = self._or_new(cache, len(prompts.counts))
        with cache.opened_by(self.engine) as contents:
            held = np.array(contents.lengths)[:, None]
            contents.hold(joined(contents.ids, prompts.sequences))
            self._warn_if_long(max(contents.lengths))
            logits, plan, density = self.runner.read(contents, np.where(kept < 0, -1, held + kept))
        return PrefillOutput(
            logits,
            cache,
            plan,
            random_weights=self.random_weights,
            quantization=self.quantization,
            density=density,
        )

    def generate(
        self,
        input_ids: TokenIds | None = None,
        *,
        attention_mask: Tensor | None = None,
        cache: Cache | None = None,
        on_token: OnToken | None = None,
        **options: Unpack[GenerationOptions],
    ) -> list[list[int]]:
        """Reads the prompts as `prefill` does, and returns each sequence's new tokens.

        Any stop token comes last. With `cache` the prompts may be left out. It then holds the new
        tokens too, or on an error is left as it was. `on_token` is called with a sequence's index
        and each token, as soon as that is known.
        """
        cache, sequences = self._prompts(input_ids, attention_mask, cache)
        request = request_for(self.engine, self.vocabulary, len(sequences), **options)
        new_ids: list[list[int]] = [[] for _ in sequences]
        with self._generation(
            cache, request, partial(joined, new=sequences), with_text=False
        ) as tokens:
            for token in tokens:
                new_ids[token.sequence].append(token.id)
                if on_token:
                    on_token(token.sequence, token.id)
        return new_ids

    def stream(
        self,
        input_ids: TokenIds | None = None,
        *,
        attention_mask: Tensor | None = None,
        cache: Cache | None = None,
        **options: Unpack[GenerationOptions],
    ) -> Generator[Token, None, None]:
        """Does what `generate` does, token by token.

        If it is left early, the cache holds the tokens that it has given.
        """
        cache, sequences = self._prompts(input_ids, attention_mask, cache)
        request = request_for(self.engine, self.vocabulary, len(sequences), **options)
        tokens = partial(self._tokens, request, partial(joined, new=sequences), with_text=True)
        return cache.streamed_by(self.engine, tokens)

    @overload
    def chat(self, messages: Messages, cache: Cache | None = None, **options: Any) -> str: ...
    @overload
    def chat(
        self, messages: Sequence[Messages], cache: Cache | None = None, **options: Any
    ) -> list[str]: ...
    def chat(self, messages: Any, cache: Cache | None = None, **options: Any) -> str | list[str]:
        """Returns the assistant's answer or, for a list of conversations, a list of answers.

        The options are `generate`'s, with the checkpoint's own sampling by default, and the chat
        template's variables, such as `tools` and `enable_thinking`. With `cache`, only what that
        does not hold of the conversation is read.
        """
        cache, request, sequences = self._chat(messages, cache, options)
        answers = [""] * len(sequences)
        with self._generation(cache, request, lambda held: sequences, with_text=True) as tokens:
            for token in tokens:
                answers[token.sequence] += token.text
        return answers if _is_batch(messages) else answers[0]

    def stream_chat(
        self, messages: Messages | Sequence[Messages], cache: Cache | None = None, **options: Any
    ) -> Generator[Token, None, None]:
        """Does what `chat` does, token by token."""
        cache, request, sequences = self._chat(messages, cache, options)
        tokens = partial(self._tokens, request, lambda held: sequences, with_text=True)
        return cache.streamed_by(self.engine, tokens)

    def score(self, contexts: TokenIds, continuations: TokenIds) -> list[Tensor]:
        """For each pair, returns the log-probability of each token of the continuation."""
        sequences, scored = parse_pairs(contexts, continuations, self.engine.shape.vocab)
        self._warn_if_long(max(map(len, sequences)))
        return [logprobs for logprobs, _ in scoring.score(self.runner, sequences, scored)]

    def plan(self, seqlen: int, *, batch: int = 1, cached: int = 0, phase: str = "prefill") -> Plan:
        """Shows the configs that would run `seqlen` new tokens after `cached` earlier ones.

        With `phase="decode"`, it shows those of the steps that would follow.
        """
        seqlen = check_count("seqlen", seqlen)
        cached = check_count("cached", cached, least=0)
        if phase == "prefill":
            return self.runner.prefill_plan(check_count("batch", batch), seqlen, cached)
        if phase == "decode":
            return self.runner.decode_plan(check_count("batch", batch), seqlen + cached)
        raise InputError(f"the phase must be 'prefill' or 'decode', not {phase!r}")

    def new_cache(self, *, batch: int = 1, max_len: int) -> Cache:
        """Makes an empty cache, with room for `batch` sequences of `max_len` tokens."""
        length = check_length(check_count("max_len", max_len))
        batch = check_count("batch", batch)
        check_cache_fits(self.engine.layout, [batch * blocks_for(length)])
        return Cache(self.engine.new_storage([length] * batch), self.engine)

    def load_cache(self, path: PathLike) -> Cache:
        """Reads a cache that was saved with the same weights and settings. Offload may differ."""
        with computing_on(self.device):
            return Cache(
                read_cache(Path(path), self.engine.as_owner, self.engine.new_storage), self.engine
            )

    def _or_new(self, cache: Cache | None, batch: int) -> Cache:
        """Checks that the caller's cache fits the call, or makes a new one."""
        if cache is None:
            return Cache(self.engine.new_storage([0] * batch), self.engine)
        if not isinstance(cache, Cache):
            raise InputError("the cache does not come from this model")
        if len(cache.lengths) != batch:
            raise InputError(
                f"the cache holds {len(cache.lengths)} sequences, but input_ids has {batch}"
            )
        return cache

    def _prompts(
        self, input_ids: TokenIds | None, attention_mask: Tensor | None, cache: Cache | None
    ) -> tuple[Cache, list[np.ndarray]]:
        if input_ids is not None:
            sequences = Prompts.parse(input_ids, attention_mask, self.engine.shape.vocab).sequences
            return self._or_new(cache, len(sequences)), sequences
        if isinstance(cache, Cache) and all(cache.lengths):
            return cache, [np.empty(0, np.int64)] * len(cache.lengths)
        raise InputError(
            "generate needs input_ids, or a cache with at least one token in each sequence"
        )

    def _chat(
        self, messages: Any, cache: Cache | None, given: Mapping[str, Any]
    ) -> tuple[Cache, Request, list[np.ndarray]]:
        variables = {
            name: value
            for name, value in given.items()
            if name not in GenerationOptions.__annotations__
        }
        conversations = messages if _is_batch(messages) else [messages]
        ids = [
            self.vocabulary.encode_chat(conversation, **variables) for conversation in conversations
        ]
        cache, sequences = self._prompts(ids, None, cache)
        options = {"max_new_tokens": CHAT_TOKENS} | {
            name: given[name] for name in given.keys() - variables.keys()
        }
        request = request_for(
            self.engine, self.vocabulary, len(ids), **self.as_the_checkpoint_answers(options)
        )
        has_tools = any(value for name, value in variables.items() if name.endswith("tools"))
        return cache, replace(request, shows_markers=has_tools), sequences

    def as_the_checkpoint_answers(self, options: Mapping[str, Any]) -> GenerationOptions:
        """Fills in the checkpoint's own sampling, and the tokens that end its turn. Not public."""
        options = with_checkpoints_sampling(self.source.generation_config, options)
        ends = [token for token in self.vocabulary.ends_of_turn if token < self.engine.shape.vocab]
        if options.get("stop_ids") is None:
            options = {**options, "stop_ids": [*self.source.stop_ids(), *ends]}
        return cast(GenerationOptions, options)

    @contextmanager
    def _generation(
        self, cache: Cache, request: Request, prompts: MakePrompts, *, with_text: bool
    ) -> Iterator[Iterator[Token]]:
        """Runs a generation in one turn with the cache, which any error undoes."""
        with cache.opened_by(self.engine) as contents:
            tokens = self._tokens(request, prompts, contents, with_text=with_text)
            with closing(tokens):
                yield tokens

    def _tokens(
        self, request: Request, prompts: MakePrompts, contents: Contents, *, with_text: bool
    ) -> Generator[Token, None, None]:
        contents.hold(prompts(contents.ids))
        longest = max(contents.lengths)
        self._warn_if_long(longest)
        streams = [
            TextStream(self.tokenizer, ids) if with_text or request.stops else None
            for ids in contents.ids
        ]
        yield from self.runner.generate(contents, request, streams)
        if longest <= self._warn_above:
            self._warn_if_long(max(contents.lengths))

    def _warn_if_long(self, length: int) -> None:
        if length > self._warn_above:
            warnings.warn(
                f"{self.name}'s config provides for {self._warn_above} tokens, "
                "and RoPE is not stretched further. "
                "rope_theta= changes it (SparDA's benchmark sets 40000 for NOSA-8B).",
                stacklevel=3,
            )

    def __repr__(self) -> str:
        lossy = self.engine.shape.lossy
        note = f", in {lossy}" if lossy else ""
        if self.random_weights:
            note += f"; {RANDOM_NOTE}"
        rule = (
            f"budget {self.budget}" if self.threshold is None else f"threshold {self.threshold:g}"
        )
        settings = f"{self.method}, offload={self.offload}, {rule}"
        return f"<Model {self.name}: {settings}, on {self.device}{note}>"


def _is_batch(messages: Any) -> bool:
    return (
        isinstance(messages, list | tuple)
        and bool(messages)
        and isinstance(messages[0], list | tuple)
    )
