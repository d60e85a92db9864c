"""A cache's results depend only on the tokens that it holds."""

import copy
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache as remembered

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import nosa_tune
from nosa_tune.engine.engine import Engine
from nosa_tune.engine.methods import PUBLISHED, infinigen
from tests.support import peers
from tests.support.kernels import ON_GPU
from tests.support.models import assert_same_logits, prompt, tiny

pytestmark = pytest.mark.usefixtures("references")
PAIR = st.tuples(*[st.integers(1, 330)] * 2)
EVENT = st.tuples(st.sampled_from(["prefill", "prefill", "truncate", "generate", "copy"]), PAIR)


@pytest.fixture(scope="module")
def three_layers(tmp_path_factory):
    """With fewer, InfiniGen's speculation would have no say in any key."""
    peers.seeded("qwen3", folder := tmp_path_factory.mktemp("history"))
    options = {
        "budget": "3,2,1,0",
        "indexer": folder / "indexer.safetensors",
        "calibration": prompt(200),
    }
    return remembered(
        lambda method, offload: nosa_tune.load(folder, method=method, offload=offload, **options)
    )


@pytest.mark.slow
@pytest.mark.skipif(
    ON_GPU, reason="in bfloat16, rounding can change the likeliest of random logits"
)
@pytest.mark.parametrize("method", PUBLISHED)
@settings(max_examples=10)
@given(offload=st.booleans(), events=st.lists(EVENT, min_size=2, max_size=5))
@example(
    offload=True, events=[("prefill", (17, 330)), ("prefill", (330, 17)), ("generate", (7, 7))]
)
@example(
    offload=False, events=[("prefill", (330, 330)), ("truncate", (20, 299)), ("prefill", (330, 1))]
)
def test_any_history_equals_a_fresh_run_on_the_same_tokens(
    three_layers, monkeypatch, method, offload, events
):
    # So that sequences lie on both sides of it.
    monkeypatch.setattr(infinigen, "CALIBRATION_TOKENS", 300)
    model, held = three_layers(method, offload), [[5], [6]]
    cache = model.prefill(held).cache
    for seed, (event, sizes) in enumerate(events):
        if event == "truncate":
            cache.truncate(sizes)
            held = [ids[:size] for ids, size in zip(held, sizes, strict=True)]
        elif event == "copy":
            cache, original = copy.copy(cache), cache
            original.reset()
            model.prefill([prompt(70), prompt(70)], cache=original)
        else:
            if event == "generate":
                new = model.generate(cache=cache, max_new_tokens=sizes[0] % 8 + 1)
            else:
                model.prefill(new := [prompt(size, seed) for size in sizes], cache=cache)
            held = [ids + more for ids, more in zip(held, new, strict=True)]
    assert cache.lengths == list(map(len, held))
    fresh = model.new_cache(batch=2, max_len=1)
    assert model.generate(cache=cache, max_new_tokens=4) == model.generate(
        held, cache=fresh, max_new_tokens=4
    )
    if model.method == "infinigen":
        assert torch.equal(*(one._contents.storage.tensors["channels"] for one in (cache, fresh)))
    whole = [[*ids, 9] for ids in cache._contents.ids]
    assert_same_logits(model.prefill([[9], [9]], cache=cache).logits, model.prefill(whole).logits)


def test_threads_take_turns_on_a_cache(monkeypatch):
    model, run = tiny(), Engine.run
    cache = model.prefill([[1]]).cache
    monkeypatch.setattr(Engine, "run", lambda *arguments: (time.sleep(0.05), run(*arguments))[1])
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda _: model.prefill([[2, 3]], cache=cache), range(4)))
    assert cache.lengths == [9]
    assert_same_logits(
        model.prefill([[4]], cache=cache).logits, model.prefill([[1, *[2, 3] * 4, 4]]).logits
    )


def test_a_callback_cannot_change_the_cache_under_its_call():
    cache = tiny().prefill([[1, 2]]).cache
    with pytest.raises(nosa_tune.InputError, match="within a call"):
        tiny().generate(cache=cache, on_token=lambda *_: cache.reset())
    assert cache.lengths == [2]


@pytest.mark.parametrize("method", ["sparse", "infinigen"])
def test_what_is_made_in_inference_mode_works_outside_it(method):
    with torch.inference_mode():
        model = nosa_tune.load("tiny", method=method, offload=True, calibration=prompt(99))
        cache = model.new_cache(max_len=64)
        model.prefill([[1, 2]], cache=cache)
        twin = copy.deepcopy(cache)
    for one in (cache, twin):
        assert model.generate([[3]], cache=one, max_new_tokens=2) == model.generate(
            [[1, 2, 3]], max_new_tokens=2
        )


@pytest.mark.parametrize("name", ["method", "offload", "budget", "device", "dtype"])
def test_a_models_settings_cannot_change(name):
    with pytest.raises(nosa_tune.InputError, match=f"{name} cannot change"):
        setattr(tiny(), name, getattr(tiny("dense"), name))


def test_numpys_and_torchs_numbers_are_numbers():
    cache = tiny().prefill([prompt(9), prompt(9)], logits_to_keep=torch.tensor(2)).cache
    for length, lengths in (
        (torch.tensor([8, 7]), [8, 7]),
        (np.array([6, 7]), [6, 7]),
        (torch.tensor(5), [5, 5]),
    ):
        cache.truncate(length)
        assert cache.lengths == lengths
    plain = {"max_new_tokens": 3, "temperature": 0.5, "top_p": 0.75, "seed": 1, "stop_ids": [7]}
    for convert in (
        torch.tensor,
        lambda value: np.array(value, np.float32 if type(value) is float else np.int32)[()],
    ):
        options = {name: convert(value) for name, value in plain.items()}
        assert tiny().generate([[1]], **options) == tiny().generate([[1]], **plain)
