"""The checks can fail."""

import inspect
import math
from functools import partial

import pytest
import torch

from nosa_tune.checkpoint.source import Source
from nosa_tune.engine.methods import METHODS
from nosa_tune.kernel_templates import TEMPLATES
from nosa_tune.search.core.checking import relative_error
from nosa_tune.search.plans.layers import LayerProblem
from tests.support import models
from tests.support.kernels import DEVICE, DTYPE, SMALL


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize(
    "garbage",
    [(1,), (0, slice(90, None)), (2, slice(None, None, 12))],
    ids=["one sequence", "the end of one", "every twelfth position"],
)
def test_garbage_in_part_of_a_batch_is_noticed(monkeypatch, on_gpu, garbage):
    monkeypatch.setattr(models, "ON_GPU", on_gpu)
    want = torch.randn(3, 100, 512, generator=torch.Generator().manual_seed(0))
    got = want * (1 + 1e-5)
    models.assert_same_logits(got, want)
    got[garbage] = got[garbage].flip(-1)
    with pytest.raises(AssertionError):
        models.assert_same_logits(got, want)


def by_reference(template, config, *arguments, **keywords):
    return template.reference(*arguments, **keywords)


@pytest.mark.usefixtures("references")
@pytest.mark.parametrize(("phase", "name"), [("prefill", "core"), ("decode", "step_attention")])
def test_the_search_rejects_a_plan_that_is_wrong_for_one_sequence_of_four(monkeypatch, phase, name):
    shape, _ = Source("tiny").describe(None, open_weights=False)
    work = (shape.step_workload if phase == "decode" else shape.workload)(DTYPE, SMALL, 4, 512)
    monkeypatch.setattr(type(work), "timed_on", lambda self, device: self)
    # The interpreter would take minutes.
    for template in TEMPLATES.values() if DEVICE.type == "cpu" else ():
        monkeypatch.setitem(vars(template), "launch", partial(by_reference, template))
    testbed = LayerProblem(
        METHODS["sparse"].schedule, work, shape, "sparse", False, (), device=DEVICE
    ).testbed()
    schedule, launch = METHODS["sparse"].schedule.config(), TEMPLATES[name].launch
    assert testbed.error(schedule) < testbed.tolerance

    def faulty(config, *arguments, **keywords):
        launch(config, *arguments, **keywords)
        signature = inspect.signature(TEMPLATES[name].reference)
        out = signature.bind(*arguments, **keywords).arguments["out"]
        out[: len(out) // 4].mul_(-8)

    monkeypatch.setitem(vars(TEMPLATES[name]), "launch", faulty)
    assert testbed.error(schedule) > testbed.tolerance


@pytest.mark.parametrize(
    ("got", "want", "error"),
    [
        ([3, -math.inf], [4, -math.inf], 0.25),
        ([math.inf, -math.inf], [math.inf, -math.inf], 0),
        ([4, math.inf], [4, -math.inf], math.inf),
        ([4, -1e30], [4, -math.inf], math.inf),
        ([4, math.nan], [4, 1], math.inf),
        ([4, 7], [4, math.nan], 0),
        ([3e38, 0], [2e38, 0], 0.5),
        ([0, 0], [0, 0], 0),
        ([1e-9, 0], [0, 0], math.inf),
    ],
)
def test_the_relative_error_of_any_values(got, want, error):
    assert relative_error(torch.tensor(got).float(), torch.tensor(want).float()) == pytest.approx(
        error
    )
