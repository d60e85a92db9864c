"""The presets whose picks agree."""

from dataclasses import replace

import pytest

import nosa_tune
from nosa_tune.api.model import Model
from nosa_tune.checkpoint.source import Source
from nosa_tune.dispatch.dispatcher import Dispatcher
from nosa_tune.engine.engine import Engine
from nosa_tune.engine.methods import METHODS
from nosa_tune.evaluation.agreement import Agreement
from nosa_tune.evaluation.passages import random_ids
from nosa_tune.models.random_weights import random_weights
from tests.support.kernels import DEVICE, DTYPE, GPU
from tests.support.models import prompt, tiny

pytestmark = pytest.mark.usefixtures("references")


def agreement(shape, budget, method, length):
    engine = Engine(
        weights=random_weights(shape, DTYPE, DEVICE),
        method=METHODS[method],
        offload=False,
        budget=budget,
    )
    model = Model("cut", engine, Dispatcher.open(GPU), strict=False, random_weights=True)
    return Agreement.of(model, random_ids(shape.vocab, 1, length)[0])


@pytest.mark.parametrize("method", ["sparse", "sparda"])
def test_quiet_queries_agree_and_plain_random_ones_do_not(method):
    shape, budget = Source("tiny").describe(None, open_weights=False)
    plain = agreement(shape, budget, method, 2048)
    quiet = agreement(replace(shape, qkv_bias=True, query_noise=0.01), budget, method, 2048)
    assert plain.kept < 0.3 < 0.9 < quiet.kept
    assert 1 <= quiet.union < 1.3 < 4 < plain.union
    assert Agreement.of(tiny(method), prompt(400)) is None


@pytest.mark.gpu
@pytest.mark.parametrize("length", [32768, 131072])
@pytest.mark.parametrize("method", ["sparse", "sparda"])
@pytest.mark.parametrize("name", ["nosa-8b-agreeing", "minicpm-8b-agreeing"])
def test_the_presets_agree_as_trained_models_do(name, method, length):
    shape, budget = Source(name).describe(None, open_weights=False)
    found = agreement(replace(shape, layers=9, hidden=1024, mlp=256), budget, method, length)
    print(name, method, length, found)
    assert 0.65 <= found.kept <= 0.8
    assert found.union >= 1.6


def test_a_strict_model_needs_no_plan_for_the_one_sequence_that_is_measured():
    assert Agreement.of(nosa_tune.load("tiny", strict=True), prompt(640)).union > 1
