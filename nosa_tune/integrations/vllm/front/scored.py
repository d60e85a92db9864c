"""The requests that ask for their prompt's log-probabilities.

Under `adaptive`, later tokens have a say in what earlier ones attend to, so a token could help to
predict itself. Such requests therefore stay with vLLM's attention.
"""

from collections.abc import Callable
from typing import Any

import wrapt


class ScoredRequests:
    """Watches a model runner, since that tells attention nothing of what a request wants."""

    def __init__(self, runner: Any) -> None:
        self._scored: set[str] = set()
        self._in_batch: list[str] = []
        wrapt.wrap_function_wrapper(runner, "add_requests", self._add_requests)
        wrapt.wrap_function_wrapper(runner.model_state, "prepare_attn", self._prepare_attn)

    def places(self) -> set[int]:
        """Returns the scored requests' places in the batch that is being described."""
        return {place for place, request in enumerate(self._in_batch) if request in self._scored}

    def _add_requests(
        self, add: Callable[..., None], runner: Any, arguments: Any, keywords: Any
    ) -> None:
        scheduled = arguments[0]
        self._scored -= scheduled.finished_req_ids
        for request in scheduled.scheduled_new_reqs:
            wanted = request.sampling_params
            if wanted and (
                wanted.prompt_logprobs is not None or wanted.prompt_logprob_token_ids is not None
            ):
                self._scored.add(request.req_id)
        return add(*arguments, **keywords)

    def _prepare_attn(
        self, prepare: Callable[..., Any], state: Any, arguments: Any, keywords: Any
    ) -> Any:
        input_batch = arguments[0] if arguments else keywords["input_batch"]
        self._in_batch = input_batch.req_ids
        return prepare(*arguments, **keywords)
