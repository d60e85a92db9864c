"""No candidate ends a search, no wrong one wins, and nothing is measured twice."""

from contextlib import closing
from dataclasses import asdict

from nosa_tune.db.store import Store
from nosa_tune.kernel_templates import TEMPLATES
from nosa_tune.search.lab import Lab
from nosa_tune.search.sampler import Sampler
from nosa_tune.search.study import Study
from nosa_tune.search.subjects import TemplateJob
from tests.search.planted import Planted, PlantedConfig
from tests.support.kernels import DEVICE, GPU, workload
from tests.support.records import H100


def search(db, template, trials, seconds=20):
    store = Store(db, writable=True)
    with closing(Lab.open(GPU, store, seed=0)) as lab:
        lab.measure_seconds = seconds
        study = Study(lab, template, TemplateJob(template, workload(keys=1024), DEVICE))
        return study.run(trials, next(iter(store.results().winners), None)), lab.outcomes, store


def test_every_planted_fault_is_recorded_and_the_slow_right_candidate_wins(db):
    best, _, store = search(db, Planted(), trials=99, seconds=8 if GPU.arch else 0.4)
    assert best == PlantedConfig("none")
    assert {one.config["fault"]: one.status for one in store.measurements()} == {
        "none": "ok",
        "abort": "crash",
        "hang": "timeout",
        "wrong": "wrong result",
        "unwritten": "wrong result",
        "wrong when ragged": "wrong result",
        "raises": "run-time error",
        "out of memory": "out of memory",
        "stray": "run-time error" if GPU.arch else "crash",
    }
    assert search(db, Planted(), trials=99)[:2] == (best, [])


def test_more_trials_measure_only_what_is_new(db):
    assert len(search(db, TEMPLATES["rms_norm"], trials=3)[1]) == 3
    best, outcomes, store = search(db, TEMPLATES["rms_norm"], trials=5)
    assert len(outcomes) == 2
    assert len(store.measurements()) == 5
    [stored] = store.results().winners
    assert (stored.config, stored.trials) == (asdict(best), 5)


def test_the_sampler_proposes_each_valid_config_once_and_learns():
    kind = TEMPLATES["selection"].config
    valid = [config for config in kind.every() if config.flaw(workload(), H100) is None]
    early_hits = 0
    for seed in range(5):
        sampler, asked = Sampler(kind, valid, seed), []
        while batch := sampler.ask(2):
            for config in batch:
                sampler.tell(config, 1.0 if config.columns == 32 else 9.0)
            asked += batch
        assert sorted(asked, key=str) == sorted(valid, key=str)
        early_hits += sum(config.columns == 32 for config in asked[: len(valid) // 2])
    assert early_hits > 0.65 * 5 * len(valid) / 4  # by chance, half of the good quarter would come in the first half
