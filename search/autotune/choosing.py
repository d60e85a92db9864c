"""Which config a new key gets: its stored winner, a newly tuned one, or failing those one that is borrowed."""

import math
import os
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import triton
from triton import Config
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.errors import OutOfResources, PTXASError

from nosa_tune.db.records import Status, Winner
from nosa_tune.db.store import database_path
from nosa_tune.dispatch.winners import Winners, distance, staleness
from nosa_tune.errors import NotTunedError, SearchError
from nosa_tune.search.autotune import as_triton, gate, patch, session, tuning
from nosa_tune.search.autotune.call import Call
from nosa_tune.search.autotune.database import read_winners
from nosa_tune.search.autotune.naming import BUDGET, DTYPES, MEASURED_AS, as_label, blank_in, label_of
from nosa_tune.search.autotune.summary import totals
from nosa_tune.search.core.trials import TIME_LIMIT
from nosa_tune.search.core.tuner import Tuner
from nosa_tune.search.core.workers.fork_server import IN_A_WORKER
from nosa_tune.utils.gpu import Gpu

UNLAUNCHABLE = OutOfResources, CompileTimeAssertionFailure, PTXASError  # raised before anything runs


def first_launch(tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A stored winner may not fit this call, whose compile-time arguments need not all be in the key."""
    if (call := Call(tuner, args, kwargs)).device is None:
        return as_triton.method("run")(tuner, *args, **kwargs)
    key, is_real = patch.key_of(tuner, args, kwargs), not kwargs.get("warmup")
    held, watch = tuner.cache.get(key), call.state.watched.get(key)
    if held and not (is_real and watch and call.fills(watch.blank)):
        return patch.launch(tuner, held, args, kwargs)
    chooser = Chooser(call)
    for config in chooser.configs():
        if is_real and not held:
            as_triton.finish_tuning(call, key, config, chooser.winner, was_tuned=chooser.was_tuned)
        try:
            result = patch.launch(tuner, config, args, kwargs)
        except UNLAUNCHABLE as error:
            failure = error
            continue
        if is_real:
            tuner.cache[key] = config
            call.state.watch(key, chooser.blank)
        return result
    raise failure


def timings(tuner: Any, config: Config, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The whole list is tuned when the first config is asked for. The times say only which one won."""
    call = Call(tuner, args, kwargs)
    if call.device is None or label_of(config) not in call.listed:
        return as_triton.method("_bench")(tuner, *args, config=config, **kwargs)
    chosen, key = call.state.chosen, patch.key_of(tuner, args, kwargs)
    if key not in chosen:
        chosen[key] = next(label for label in map(label_of, Chooser(call).configs()) if label in call.listed)
    return [0.0 if label_of(config) == chosen[key] else math.inf] * 3


class Chooser:
    def __init__(self, call: Call) -> None:
        assert call.device
        self.call, self.device, self.gpu = call, call.device, Gpu.of(call.device)
        self.database = session.current().database(database_path(call.options.db))
        self.packaged = [one for one in read_winners(call.options.winners) if one.template == call.name]
        self.may_work = not call.kwargs.get("warmup") and IN_A_WORKER not in os.environ
        # Of the latest config: its winner if it has one, and the tensors that had no data when it was checked.
        self.winner: Winner | None = None
        self.was_tuned, self.blank = False, frozenset[str]()

    def configs(self) -> Iterator[Config]:
        """From the best. The next is asked for only if one cannot be launched."""
        call = self.call
        if len(call.listed) == 1 and not (call.searches or call.options.reference):
            yield from call.listed.values()
            return
        if call.options.check and self.may_work:
            yield from self._gated()
            return
        if (stored := self._stored()) and (config := self._if_settled(stored)) and self._serves(stored, config):
            totals.update(stored=1)
            yield config
        if call.options.tune and self.may_work:
            yield self._tuned(stored)
        self.winner, self.was_tuned = None, False
        totals.update(untuned=1)
        yield from self._borrowed(self._likeliest())

    def _gated(self) -> Iterator[Config]:
        """For `run --check`. A winner that fails is not launched."""
        stored = self._stored()
        if gate.passes(self.call, stored, config := stored and self._if_settled(stored)):
            totals.update(stored=1)
            yield config
        totals.update(untuned=1)
        yield from self._borrowed([one for one in self._likeliest() if not config or one != config])

    def _stored(self) -> Winner | None:
        """The user's, unless only a library's is fresh. A library's check is of its own files alone."""
        call = self.call
        own = self.database.winners(gpu=self.gpu.name, template=call.name, workload=call.key)
        winners = Winners(self.gpu, [] if call.options.check and call.options.winners else own, self.packaged)
        return next((winner for winner, _ in winners.exact(call, call.key)), None)

    def _if_settled(self, winner: Winner) -> Config | None:
        """Unless more trials, more time or better data could now give another."""
        call = self.call
        if staleness(winner, call) or winner.basis.get(BUDGET, winner.trials) < call.budget:
            return None
        if winner.basis.get(TIME_LIMIT, math.inf) < call.options.timeout:
            return None
        if self.may_work and call.fills(blank_in(winner.basis)):
            return None
        self.winner, self.blank = winner, blank_in(winner.basis)
        as_triton.publish_timings(call, winner, self.database)
        return call.config_of(winner.config, winner.fingerprint)

    def _serves(self, winner: Winner, config: Config) -> bool:
        """A bucket's winner was tuned for one of its sizes, and the others borrow it."""
        if not self.call.options.buckets or winner.basis.get(MEASURED_AS) == self.call.measured_as:
            return True
        try:
            return any(self._borrowed([config]))
        except SearchError:
            return False

    def _tuned(self, seen: Winner | None) -> Config:
        call = self.call

        def tune(tuner: Tuner) -> Config:
            stored = self._stored()  # another thread or process may have tuned it meanwhile
            if stored and stored != seen and not call.options.buckets and (config := self._if_settled(stored)):
                totals.update(stored=1)
                return config
            self.winner, self.was_tuned = tuning.tune(call, tuner, stored), True
            self.blank = blank_in(self.winner.basis)
            return call.config_of(self.winner.config, self.winner.fingerprint)

        if config := self._in_workers(tune, "is timed in this process, unchecked"):
            return config
        self.was_tuned = True
        return as_triton.time_in_this_process(call, self._harmless(list(call.listed.values())))

    def _borrowed(self, configs: list[Config]) -> Iterator[Config]:
        """Configs that were not tuned for this call are checked if it has a reference, or if any has done harm."""
        call = self.call
        if not self.may_work or not (call.options.reference or self._harmful()):
            yield from configs
        elif known := self._known_right(configs):
            yield from known
        elif call.is_captured and not call.options.reference:
            yield from self._harmless(configs)
        elif found := self._in_workers(partial(tuning.first_right, call, configs), "runs unchecked"):
            config, self.blank = found
            yield config
        else:
            yield from self._harmless(configs)

    def _known_right(self, configs: list[Config]) -> list[Config]:
        """The first, if the database shows that it is right here and that those before it are not."""
        call = self.call
        here = {"gpu": self.gpu.name, "template": call.name, "workload": call.key, "triton": triton.__version__}
        known = {as_label(one.config): one for one in self.database.measurements(**here, fingerprint=call.measured_as)}
        for config in configs:
            if (one := known.get(label_of(config))) is None or call.fills(blank_in(one.evidence)):
                break
            if one.status == Status.OK and (call.options.reference or known.keys() >= call.listed.keys()):
                self.blank = blank_in(one.evidence)
                return [config]
        return []

    def _in_workers(self, task: Callable[[Tuner], Any], otherwise: str) -> Any:
        """The task's result, or None if no worker can take this call and it has no reference to meet."""
        call = self.call
        if call.is_captured:
            raise NotTunedError(
                f"{call.name} cannot be tuned or checked while a CUDA graph is captured; "
                "call it once with these sizes before the capture"
            )
        try:
            with session.current().tuner(self.database, self.device) as tuner:
                return task(tuner)
        except tuning.Unreplayable as error:
            if call.options.reference:
                raise SearchError(str(error)) from error
            warnings.warn(f"{call.name} {otherwise}: {error}", stacklevel=1)
            return None

    def _likeliest(self) -> list[Config]:
        """The nearest winners with these dtypes, then the listed configs. Any that has done harm comes last."""
        call, harmful = self.call, self._harmful()
        gap_to = partial(distance, call.key, is_size=lambda name: True, must_match=[DTYPES])
        own = self.database.winners_near(call.key, template=call.name, arch=self.gpu.arch)
        winners = Winners(self.gpu, own, self.packaged)
        near = (call.config_of(one.config, one.fingerprint) for one, _ in winners.nearest(call, gap_to, farthest=1e9))
        configs = {label_of(one): one for one in (*filter(None, near), *call.listed.values())}
        return [configs[label] for label in sorted(configs, key=harmful.__contains__)]

    def _harmful(self) -> set[str]:
        return self.database.harmful(self.gpu, self.call.name, self.call.code)

    def _harmless(self, configs: list[Config]) -> list[Config]:
        harmful = self._harmful()
        if harmless := [config for config in configs if label_of(config) not in harmful]:
            return harmless
        raise SearchError(f"every config of {self.call.name} has crashed or been wrong, and none can be checked here")
