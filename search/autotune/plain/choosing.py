"""Which config a plain launch gets. Whatever goes wrong in finding one, it gets the launch as written."""

from collections.abc import Callable
from functools import partial
from typing import Any

from triton import Config

from nosa_tune.errors import InputError
from nosa_tune.search.autotune import gate, session, tuning
from nosa_tune.search.autotune.arguments import holds_addresses
from nosa_tune.search.autotune.choosing import Chooser
from nosa_tune.search.autotune.naming import MEASURED_AS, blank_in
from nosa_tune.search.autotune.patch import Watch
from nosa_tune.search.autotune.plain.call import PlainCall
from nosa_tune.search.autotune.plain.launcher import Entry, Keywords, Launcher
from nosa_tune.search.autotune.summary import Row, rows, totals
from nosa_tune.search.core.timing import is_at_memory_speed
from nosa_tune.search.core.tuner import Tuner
from nosa_tune.utils.text import pairs

MOST_SEARCHES = 16  # for one kernel in one process, in case an integer such as a seed never repeats


class AsWritten(Exception):
    """With the reason."""


def entry_for(launcher: Launcher, held: Entry | None, grid: Any, args: tuple[Any, ...], kwargs: Keywords) -> Entry:
    call, watch = PlainCall(launcher, grid, args, kwargs), held and held.watch
    if held and watch and (call.is_captured or (watch.blank and not call.fills(watch.blank))):
        return held
    rows.append(row := Row(call.kernel.fn.__name__))
    try:
        config = (chooser := PlainChooser(call)).choose()
    except InputError:
        raise
    except Exception as error:  # tuning is a favour, and must not end the program
        totals.update(untuned=1)
        row.as_written(str(error).partition("\n")[0])
        return Entry(row, watch=Watch(frozenset()) if call.is_captured else None)

    written, winner = call.written.all_kwargs(), chooser.winner
    changes = {name: value for name, value in config.all_kwargs().items() if value != written.get(name)}
    if winner:
        row.before_us, row.after_us = winner.default_us, winner.time_us
    if changes:
        row.outcome = pairs(changes)
    elif winner and is_at_memory_speed(winner.default_us, winner.compiled.get("memory_us")):
        row.as_written("it is at the memory's speed")
    else:
        row.as_written("nothing was both right and clearly faster")
    return Entry(row, changes, Watch(chooser.blank, watch.launches if watch else 0) if chooser.blank else None)


class PlainChooser(Chooser):
    call: PlainCall

    def __init__(self, call: PlainCall) -> None:
        if call.device is None:
            raise AsWritten("it is not on an NVIDIA GPU")
        if call.kwargs.get("launch_cooperative_grid"):
            raise AsWritten("its programs must all fit the GPU at once")
        super().__init__(call)

    def choose(self) -> Config:
        call, stored = self.call, self._stored()
        config = stored and self._if_settled(stored)
        if self.winner and not config:
            raise AsWritten("its bucket's winner does not meet the constraint here")
        if call.options.check:
            if not call.is_captured and (holds_addresses(call.arguments) or not tuning.has_room(call)):
                raise AsWritten("it cannot be copied to a worker")
            if not gate.passes(call, stored, config):
                raise AsWritten("it failed the check")
        if not (stored and config):
            if not call.options.tune:
                raise AsWritten("tuning is off")
            return self._in_a_worker(self._tune)
        totals.update(stored=1)
        moves_constants = config.kwargs != call.written.kwargs
        if not moves_constants or stored.basis.get(MEASURED_AS) == call.measured_as or self._known_right([config]):
            return config
        config, self.blank = self._in_a_worker(partial(tuning.first_right, call, [config, call.written]))
        return config

    def _tune(self, tuner: Tuner) -> Config:
        stored = self._stored()  # another process may have tuned it meanwhile
        if stored and not self.call.declared and (config := self._if_settled(stored)):
            totals.update(stored=1)
            return config
        self.winner = tuning.tune(self.call, tuner, None)
        self.blank = blank_in(self.winner.basis)
        return self.call.config_of(self.winner.config, self.winner.fingerprint)

    def _in_a_worker(self, task: Callable[[Tuner], Any]) -> Any:
        launcher = self.call.launcher
        if self.call.is_captured:
            raise AsWritten("it was in a CUDA graph's capture")
        if launcher.searches == MOST_SEARCHES:
            raise AsWritten(f"{MOST_SEARCHES} of its keys have been tuned in this process")
        launcher.searches += 1
        with session.current().tuner(self.database, self.device) as tuner:
            return task(tuner)
