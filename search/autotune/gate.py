"""`nosa-tune run --check`: whether each launch has a winner that is fresh, right, and as fast as it was."""

import json
from pathlib import Path

from triton import Config

from nosa_tune.db.records import Winner
from nosa_tune.dispatch.winners import staleness
from nosa_tune.errors import SearchError
from nosa_tune.search.autotune import session, tuning
from nosa_tune.search.autotune.call import Call
from nosa_tune.search.autotune.naming import MEASURED_AS, label_of
from nosa_tune.search.autotune.summary import FINDINGS
from nosa_tune.search.core.study import Study

SLOWER, NOISE_US = 1.1, 2.0


def passes(call: Call, winner: Winner | None, config: Config | None) -> bool:
    """`config` is the winner's, if that could be used without tuning."""
    folder = Path(str(call.options.check))
    if winner is None:
        fault = "missing"
    elif config is None:
        fault = f"stale: {staleness(winner, call) or 'it would be tuned again'}"
    else:
        fault = _measured_fault(call, winner, config, folder / "measurements.db")
    with (folder / FINDINGS).open("a") as findings:
        print(json.dumps([call.title, fault]), file=findings)
    return not fault


def _measured_fault(call: Call, winner: Winner, config: Config, scratch: Path) -> str:
    """It is measured into a database of its own, so that no earlier result can stand in."""

    def fault(study: Study) -> str:
        ours = study.problem.parse(json.loads(label_of(config)))
        try:
            study.first_right([ours])
        except SearchError:
            return f"wrong: {study.trials.entries[ours].detail}"
        if study.problem.device.type == "cpu" and not call.timer:  # the interpreter's times say nothing
            return ""
        now, *first = study.time_again([ours, *filter(study.trials.time, list(call.listed)[:1])])
        bounds = [*first, *[winner.time_us] * (winner.basis.get(MEASURED_AS) == call.measured_as)]
        bound = min(bounds, default=now)
        return f"slower: {now:.1f} µs, against {bound:.1f}" if now > SLOWER * bound + NOISE_US else ""

    assert call.device
    if call.is_captured:
        return "unchecked: its first launch is in a CUDA graph's capture"
    try:
        with session.current().tuner(session.current().database(scratch), call.device) as tuner:
            return tuning.with_study(call, tuner, [config], len(call.listed), fault)[0]
    except tuning.Unreplayable as error:
        return f"unchecked: {error}"
