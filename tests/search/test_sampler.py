"""The sampler, on made-up kernels and on recorded ones."""

import json
import math
import random
from pathlib import Path
from statistics import median

import optuna
import pytest

from nosa_tune import Space
from nosa_tune.benchmarks import replays
from nosa_tune.search.core.problem import Outcome
from nosa_tune.search.core.proposing import FACTS, Proposer, new_study
from nosa_tune.search.core.sampler import CompilerAwareSampler
from tests.support.records import H100

TILES = {"M": [16, 32, 64, 128, 256], "N": [16, 32, 64, 128, 256], "num_warps": [1, 2, 4, 8, 16]}
TILES |= {"num_stages": [1, 2, 3, 4, 5, 6], "order": ["rows", "columns"]}
DEFAULT = {"M": 64, "N": 64, "num_warps": 4, "num_stages": 2, "order": "rows"}


def product(point):
    """Large tiles are faster, until they spill or do not fit."""
    wanted = 40 + point["M"] * point["N"] // (32 * point["num_warps"])
    shared = 256 * point["num_stages"] * (point["M"] + point["N"])
    facts = {
        "registers": min(wanted, 255),
        "spills": 4 * max(wanted - 255, 0),
        "shared": shared,
        "occupancy": 8,
    }
    time = (1 + 64 / point["M"] + 64 / point["N"] + 1 / point["num_stages"]) * (
        1 + facts["spills"] / 100
    )
    return time * (
        1.1 if point["order"] == "rows" else 1
    ) if shared <= H100.shared_memory else None, facts


def searched(space, measure, seed, first, trials):
    proposer = Proposer(space, CompilerAwareSampler(space, H100, seed))
    tried = []
    batch = proposer.ask_for(first)
    while batch:
        proposer.tell((point, Outcome(*measure(point))) for point in batch)
        tried += batch
        batch = proposer.ask(min(8, trials - len(tried)))
    return tried


def test_it_serves_a_study_that_optuna_itself_drives():
    def objective(trial):
        time, facts = product(
            {name: trial.suggest_categorical(name, choices) for name, choices in TILES.items()}
        )
        trial.set_user_attr(FACTS, facts)
        if time is None:
            raise optuna.TrialPruned
        return math.log2(time)

    study = new_study(CompilerAwareSampler(Space(TILES), H100, seed=0))
    study.enqueue_trial(DEFAULT)
    study.optimize(objective, n_trials=20)
    assert len({str(trial.params) for trial in study.trials}) == 20
    assert product(study.best_params)[0] < 0.7 * product(DEFAULT)[0]


def test_an_outcome_that_a_vote_overturns_is_told_again():
    proposer = Proposer(Space(TILES), optuna.samplers.RandomSampler(seed=0))
    fast, slow = proposer.ask(2)
    proposer.tell([(fast, Outcome(1.0, {})), (slow, Outcome(4.0, {}))])
    assert proposer.study.best_params == fast
    proposer.tell([(fast, Outcome(None, {}))])
    assert (proposer.study.best_params, len(proposer.study.trials)) == (slow, 2)


def test_without_facts_each_valid_config_is_proposed_once():
    space = Space(
        {"a": [None, 1, 2, 4], "b": [True, False], "c": ["x", 0, -1.5]}, lambda a, b: a or b
    )
    tried = searched(space, lambda one: (one["a"], {}), 0, [{"a": None, "b": True, "c": 0}], 99)
    assert sorted(map(str, tried)) == sorted(map(str, space.points(random.Random(0))))


def test_the_facts_keep_it_from_compiling_what_is_far_from_fitting():
    def wasted(measure):
        tried = (
            one for seed in range(5) for one in searched(Space(TILES), measure, seed, [DEFAULT], 40)
        )
        return sum(
            facts["shared"] > 256 << 10 or facts["spills"] > 1000
            for _, facts in map(product, tried)
        )

    assert wasted(product) < 0.6 * wasted(lambda point: (product(point)[0], {}))


@pytest.mark.parametrize(
    "older", [lambda point: True, lambda point: point != DEFAULT], ids=["all", "some"]
)
def test_it_goes_on_from_measurements_that_were_stored_without_an_occupancy(older):
    def measure(point):
        time, facts = product(point)
        return time, {
            name: fact for name, fact in facts.items() if name != "occupancy" or not older(point)
        }

    assert len(searched(Space(TILES), measure, 0, [DEFAULT], 24)) == 24


@pytest.mark.slow
def test_it_gets_closer_to_the_floor_of_a_huge_bowl_than_chance():
    space = Space({name: [1, 2, 4, 8, 16, 32] for name in "abcdefg"})

    def bowl(point):
        return 1 + 0.1 * sum(abs(math.log2(one / 4)) for one in point.values()), {}

    ours = [searched(space, bowl, seed, [dict.fromkeys(space.axes, 32)], 48) for seed in range(3)]
    chance = [list(space.points(random.Random(seed)))[:48] for seed in range(3)]
    ours, chance = (
        median(min(bowl(one)[0] for one in run) for run in runs) for runs in (ours, chance)
    )
    assert ours <= 1.2 < chance


@pytest.mark.slow
@pytest.mark.parametrize("sampler", replays.ENTRANTS)
def test_a_replay_gives_each_sampler_the_default_and_as_many_distinct_compiles(tmp_path, sampler):
    points = [
        DEFAULT,
        *(one for one in Space(TILES).points(random.Random(0)) if one != DEFAULT and one["M"] > 16),
    ]
    rows = [[*one.values(), product(one)[0], *product(one)[1].values()] for one in points]
    held = {
        "gpu": H100.name,
        "arch": 90,
        "axes": TILES,
        "facts": list(product(DEFAULT)[1]),
        "rows": rows,
    }
    (path := tmp_path / "product.json").write_text(json.dumps(held))
    tried = replays.replay(recording := replays.Recording(path), replays.ENTRANTS[sampler], 0)
    assert (tried[0], len(set(map(str, tried)))) == (DEFAULT, replays.COMPILES)
    assert 1 <= recording.shortfall(tried) < recording.shortfall([DEFAULT])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["attention", "product", "template", "lora_shrink", "lora_expand"])
def test_it_ends_close_to_the_best_of_a_recorded_space(name):
    recording = replays.Recording(Path(__file__).parents[2] / f"reports/spaces/{name}.json")
    runs = [replays.replay(recording, replays.ENTRANTS["Ours"], seed) for seed in range(5)]
    assert median(map(recording.shortfall, runs)) <= replays.CLOSE
