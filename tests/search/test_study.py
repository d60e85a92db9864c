"""No candidate ends a search, no wrong one wins, and nothing is measured twice."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from typing import Literal

import optuna
import pytest

from nosa_tune.db.records import Status
from nosa_tune.db.store import Store
from nosa_tune.dispatch.winners import staleness
from nosa_tune.kernel_templates import TEMPLATES
from nosa_tune.kernel_templates.linear.rms_norm import RmsNorm, RmsNormConfig
from nosa_tune.search.core.sampler import CompilerAwareSampler
from nosa_tune.search.core.study import Study
from nosa_tune.search.core.timing import beats, knock_out
from nosa_tune.search.core.trialling import Trialler
from nosa_tune.search.core.tuner import Tuner
from nosa_tune.search.core.workers.gpus import local_gpus
from nosa_tune.search.plans.templates import TemplateProblem
from tests.search.planted import Planted, PlantedConfig
from tests.support.kernels import DEVICE, GPU, workload


@pytest.fixture(scope="module")
def workers():
    [workers] = local_gpus(DEVICE)
    yield workers
    workers.close()


def search(workers, db, template, trials, seconds=20):
    tuner = Tuner([workers], store := Store(db, writable=True), seed=0)
    tuner.measure_seconds = seconds
    study = Study(tuner, workers, TemplateProblem(template, workload(keys=1024), device=DEVICE))
    held = (winner for winner in store.results().winners if winner.template == template.name)
    return template.config(**study.run(trials, next(held, None)).config), tuner.outcomes, store


@pytest.mark.slow
def test_every_planted_fault_is_recorded_and_the_slow_right_candidate_wins(workers, db):
    best, _, store = search(
        workers, db, Planted(), trials=99, seconds=(seconds := 8 if GPU.arch else 0.4)
    )
    assert best == PlantedConfig("none")
    assert {one.config["fault"]: one.status for one in store.measurements()} == {
        "none": "ok",
        "abort": "crash",
        "hang": "timeout",
        "wrong": "wrong result",
        "unwritten": "wrong result",
        "wrong when ragged": "wrong result",
        "wrong on new inputs": "wrong result",
        "raises": "run-time error",
        "out of memory": "out of memory",
        "stray": "crash",
    }
    # Which may pass.
    assert search(workers, db, Planted(), trials=99, seconds=seconds)[:2] == (
        best,
        ["out of memory"],
    )


def test_more_trials_measure_only_what_is_new(workers, db):
    assert len(search(workers, db, TEMPLATES["rms_norm"], trials=3)[1]) == 3
    best, outcomes, store = search(workers, db, TEMPLATES["rms_norm"], trials=5)
    assert len(outcomes) == 2
    assert len(store.measurements()) == 5
    [stored] = store.results().winners
    assert (stored.config, stored.trials) == (asdict(best), 5)


@dataclass(frozen=True)
class NarrowConfig(RmsNormConfig):
    tokens: Literal[2] = 2


class Narrow(RmsNorm):
    config = NarrowConfig


def test_a_widened_space_measures_only_what_is_new(workers, db):
    assert len(search(workers, db, Narrow(), trials=99)[1]) == 4
    _, outcomes, store = search(workers, db, RmsNorm(), trials=99)
    assert len(outcomes) == 12
    assert len(store.measurements()) == 16


def test_two_searches_and_a_reader_share_a_database(workers, db):
    Store(db, writable=True)
    with ThreadPoolExecutor() as threads:
        searches = [
            threads.submit(search, workers, db, TEMPLATES[name], 6)
            for name in ("rms_norm", "compress")
        ]
        seen = [0]
        while not all(one.done() for one in searches):
            seen.append(len(Store(db, writable=False).measurements()))
    assert [len(one.result()[1]) for one in searches] == [6, 6]
    assert seen == sorted(seen)
    assert len(set(seen)) > 2


@pytest.mark.parametrize(("default_us", "goes_on"), [(20, True), (10, False)])
def test_only_a_starting_point_at_the_memorys_speed_ends_a_search(workers, db, default_us, goes_on):
    tuner = Tuner([workers], Store(db, writable=True), seed=0)
    study = Study(tuner, workers, TemplateProblem(RmsNorm(), workload(keys=1024), device=DEVICE))
    study._memory_time = 10
    study.trials.record(RmsNormConfig(), Status.OK, times_us=[default_us])
    study.trials.record(RmsNormConfig(warps=1), Status.OK, times_us=[10])
    assert study.may_gain() == goes_on


def test_a_gain_inside_the_noise_is_none():
    noise = random.Random(0)

    def wins(gain, spread):
        rounds = (
            [scale * noise.lognormvariate(0, spread) for _ in range(20)] for scale in (1 - gain, 1)
        )
        return beats(*rounds)

    assert sum(wins(0.0, 0.03) for _ in range(200)) < 12
    assert all(wins(0.06, 0.03) for _ in range(200))
    assert not wins(0.002, 0.0)
    assert wins(0.004, 0.0)


def test_entrants_race_again_until_a_small_gain_shows():
    noise, speeds, raced = random.Random(0), {"holder": 1.0, "slow": 1.2, "better": 0.98}, []

    def race(entrants):
        raced.append(entrants)
        return [
            [speeds[one] * noise.lognormvariate(0, 0.03) for _ in range(36 // len(entrants))]
            for one in entrants
        ]

    once, thrice = (
        sum(knock_out(list(speeds), race, most)[0] == "better" for _ in range(100))
        for most in (1, 3)
    )
    assert once < 60 < 85 < thrice
    assert {tuple(entrants) for entrants in raced} == {tuple(speeds), ("holder", "better")}
    assert knock_out(["holder", "tied"], lambda entrants: [[1.0], [0.999]], 3) == (
        "holder",
        {"holder": 1.0, "tied": 0.999},
    )


@pytest.mark.parametrize("name", ["rms_norm", "keep"])
def test_every_config_of_a_built_in_template_is_a_trial_that_optuna_asked_for_and_heard_of(
    workers, db, monkeypatch, name
):
    asked, studies, sampled = [], set(), []
    ask, sample = optuna.Study.ask, CompilerAwareSampler.sample_relative

    def noting_ask(study, *arguments):
        asked.append(ask(study, *arguments))
        studies.add(study)
        return asked[-1]

    def noting_sample(*arguments):
        sampled.append(sample(*arguments))
        return sampled[-1]

    monkeypatch.setattr(optuna.Study, "ask", noting_ask)
    monkeypatch.setattr(CompilerAwareSampler, "sample_relative", noting_sample)
    configs = [
        measurement.config
        for measurement in search(workers, db, TEMPLATES[name], trials=10)[2].measurements()
    ]
    assert sorted(map(str, configs)) == sorted(
        str(dict(sorted(trial.params.items()))) for trial in asked
    )
    assert len(sampled) == 9  # all but the default
    assert all(config in configs for config in sampled)
    [study] = studies
    assert [trial.state for trial in study.trials] == [optuna.trial.TrialState.COMPLETE] * 10


def test_a_winner_is_stale_once_its_space_grows_and_then_meets_each_new_choice_whatever_the_trials(
    workers, db
):
    [narrow] = search(workers, db, Narrow(), trials=2)[2].winners()
    assert staleness(narrow, Narrow()) is None
    grown = type("Grown", (RmsNorm,), {"fingerprint": narrow.fingerprint})()
    assert staleness(narrow, grown) == "it has not met tokens=1"

    store = search(workers, db, RmsNorm(), trials=2)[2]
    assert {measurement.config["tokens"] for measurement in store.measurements()} == {
        *RmsNorm().choices["tokens"]
    }
    assert staleness(store.winners()[0], RmsNorm()) is None


def test_an_incumbent_that_is_slower_than_the_default_gives_way_however_small_the_gap(
    workers, db, monkeypatch
):
    default = RmsNormConfig()

    def race_with(default_us):
        monkeypatch.setattr(
            Trialler,
            "race",
            lambda self, worker, problem, configs: [
                [default_us if c == default else 10] for c in configs
            ],
        )

    race_with(20)
    assert search(workers, db, RmsNorm(), trials=2)[0] != default
    race_with(9.99)
    assert search(workers, db, RmsNorm(), trials=3)[0] == default
