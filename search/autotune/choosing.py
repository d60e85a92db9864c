"""Which config a new key gets: its stored winner, a newly tuned one, or failing those the likeliest."""

import math
import os
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from triton import Config
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime import Autotuner
from triton.runtime.errors import OutOfResources, PTXASError

from nosa_tune.basics.gpu import Gpu
from nosa_tune.db.records import Winner
from nosa_tune.db.store import database_path
from nosa_tune.dispatch.winners import distance, staleness
from nosa_tune.errors import DatabaseError, NotTunedError, SearchError
from nosa_tune.search.autotune import session, standin
from nosa_tune.search.autotune.call import Call
from nosa_tune.search.autotune.naming import DTYPES, label_of
from nosa_tune.search.autotune.summary import totals
from nosa_tune.search.autotune.tuning import trials_for, tune
from nosa_tune.search.core.nursery import IN_A_WORKER

UNLAUNCHABLE = OutOfResources, CompileTimeAssertionFailure, PTXASError  # raised before anything runs


def first_launch(tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A stored winner may not fit this call, whose compile-time arguments need not all be in the key."""
    if (call := Call(tuner, args, kwargs)).device is None:
        return _tritons("run")(tuner, *args, **kwargs)
    for config in Chooser(call).configs():
        try:
            result = standin.launch(tuner, config, args, kwargs)
        except UNLAUNCHABLE as error:
            failure = error
            continue
        if not kwargs.get("warmup"):
            tuner.cache[standin.key_of(tuner, args, kwargs)] = config
        return result
    raise failure


def timings(tuner: Any, config: Config, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The whole list is tuned when the first config is asked for. The times say only which one won."""
    call = Call(tuner, args, kwargs)
    if call.device is None or label_of(config) not in call.listed:
        return _tritons("_bench")(tuner, *args, config=config, **kwargs)
    chosen, key = vars(tuner).setdefault("nosa_chosen", {}), standin.key_of(tuner, args, kwargs)
    if key not in chosen:
        chosen[key] = next(label for label in map(label_of, Chooser(call).configs()) if label in call.listed)
    return [0.0 if label_of(config) == chosen[key] else math.inf] * 3


def _tritons(method: str) -> Callable[..., Any]:
    return standin.replaced.get(method) or getattr(Autotuner, method)


class Chooser:
    def __init__(self, call: Call) -> None:
        assert call.device
        self.call, self.device, self.gpu = call, call.device, Gpu.of(call.device)
        self.database = session.current().database(database_path(call.options.db))

    def configs(self) -> Iterator[Config]:
        """From the best. The next is asked for only if one cannot be launched."""
        call = self.call
        if len(call.listed) == 1 and not call.options.widen:
            yield from call.listed.values()
            return
        if (stored := self._stored()) and (config := self._if_settled(stored)):
            totals.update(stored=1)
            vars(call.tuner).setdefault("configs_timings", {config: [stored.time_us / 1000] * 3})
            yield config
        if call.options.tune and not call.kwargs.get("warmup") and IN_A_WORKER not in os.environ:
            yield from self._tuned(stored)
        totals.update(untuned=1)
        yield from self._likeliest()

    def _stored(self) -> Winner | None:
        return next((winner for winner, _ in self.database.winners(self.gpu).exact(self.call, self.call.key)), None)

    def _if_settled(self, winner: Winner) -> Config | None:
        settled = not staleness(winner, self.call) and winner.trials >= trials_for(self.call)
        return self.call.config_with(winner.config) if settled else None

    def _tuned(self, seen: Winner | None) -> Iterator[Config]:
        call = self.call
        if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise NotTunedError(
                f"{call.name} cannot be tuned while a CUDA graph is captured; "
                "call it once with these sizes before the capture, or set tune=False"
            )
        try:
            with session.current().tuner(self.database, self.device) as tuner:
                stored = self._stored()  # another thread or process may have tuned it meanwhile
                if stored and stored != seen and (config := self._if_settled(stored)):
                    totals.update(stored=1)
                else:
                    config = call.config_with(tune(call, tuner, stored).config)
        except (SearchError, DatabaseError) as error:
            if call.options.reference and isinstance(error, SearchError):
                raise
            warnings.warn(f"{call.name} was not tuned, and runs unchecked: {error}", stacklevel=1)
        else:
            yield config

    def _likeliest(self) -> list[Config]:
        """The nearest winners with these dtypes, then the listed configs. Any that has failed anywhere comes last."""
        call = self.call
        gap_to = partial(distance, call.key, is_size=lambda name: True, must_match=[DTYPES])
        near = (winner for winner, _ in self.database.winners(self.gpu).nearest(call, gap_to, farthest=1e9))
        configs = [*filter(None, (call.config_with(winner.config) for winner in near)), *call.listed.values()]
        failed = self.database.failed(self.gpu, call.name)
        return sorted({label_of(one): one for one in configs}.values(), key=lambda one: label_of(one) in failed)
