"""Continued prefill, offload, and what a cache holds."""

import gc
import weakref

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import nosa_tune
from nosa_tune.dispatch.kernels import Kernels
from nosa_tune.engine.methods.infinigen import Calibration, InfiniGenPrefill
from nosa_tune.engine.prefill import Prefill
from nosa_tune.kernel_templates.cache.pinned import pinned_bytes
from nosa_tune.search.core.checking import relative_error
from tests.support.models import assert_same_logits, prompt, tiny

pytestmark = pytest.mark.usefixtures("references")
METHODS = ["dense", "sparse", "infinigen", "sparda"]
CUTS = st.lists(st.integers(1, 690), min_size=2, max_size=2, unique=True).map(sorted)


@pytest.mark.slow
@settings(max_examples=16)
@given(
    method=st.sampled_from(METHODS),
    offload=st.booleans(),
    cuts=st.lists(CUTS, min_size=1, max_size=2),
)
def test_any_split_equals_one_prefill_of_the_whole(method, offload, cuts):
    prompts, cache = [prompt(700, seed) for seed in range(len(cuts))], None
    pieces = [
        [ids[:first], ids[first:second], ids[second:]]
        for ids, (first, second) in zip(prompts, cuts, strict=True)
    ]
    for step in zip(*pieces, strict=True):
        output = tiny(method, offload).prefill(
            step, cache=cache, logits_to_keep=min(10, *map(len, step))
        )
        cache = output.cache
    assert cache.lengths == [700] * len(cuts)
    assert_same_logits(output.logits, tiny(method).prefill(prompts, logits_to_keep=10).logits)


@pytest.mark.parametrize("offload", [False, True])
def test_one_document_many_questions(offload):
    model, document = tiny("sparse", offload), prompt(530)
    cache = model.new_cache(max_len=700)
    pages = cache._contents.storage.tensors["pages"].data_ptr()
    model.prefill([document], cache=cache)
    for seed in (1, 2):
        cache.truncate(500)
        answer = model.prefill([prompt(170, seed)], cache=cache, logits_to_keep=9)
        assert_same_logits(
            answer.logits,
            tiny().prefill([document[:500] + prompt(170, seed)], logits_to_keep=9).logits,
        )
    cache.reset()
    assert torch.equal(
        model.prefill([prompt(99)], cache=cache).logits, model.prefill([prompt(99)]).logits
    )
    assert cache._contents.storage.tensors["pages"].data_ptr() == pages


def test_each_sequence_may_be_truncated_to_its_own_length():
    cache = tiny().prefill([prompt(30), prompt(20)]).cache
    cache.truncate([5, 100])
    assert cache.lengths == [5, 20]
    for bad in (-1, [1], 1.5):
        with pytest.raises(nosa_tune.InputError, match="cannot truncate"):
            cache.truncate(bad)


@pytest.mark.parametrize("offload", [False, True])
def test_an_error_midway_leaves_the_cache_as_it_was(monkeypatch, offload):
    model, ids = tiny("sparse", offload), prompt(600)
    cache = model.prefill([ids[:450]]).cache

    def fail_in_the_last_layer(self, layer, kv):
        if layer == 1:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Prefill, "finish", fail_in_the_last_layer)
        with pytest.raises(KeyboardInterrupt):
            model.prefill([prompt(200, seed=9)], cache=cache)
    assert cache.lengths == [450]
    continued = model.prefill([ids[450:]], cache=cache, logits_to_keep=9)
    assert_same_logits(continued.logits, tiny().prefill([ids], logits_to_keep=9).logits)


def test_a_cache_must_match_the_model_and_the_batch():
    cache = tiny().prefill([[1]]).cache
    with pytest.raises(nosa_tune.InputError, match="does not come from this model"):
        tiny("dense").prefill([[1]], cache=cache)
    with pytest.raises(nosa_tune.InputError, match="holds 1 sequences"):
        tiny().prefill([[1], [2]], cache=cache)


def test_offload_leaves_every_layers_keys_and_values_on_the_host():
    resident, offloaded = (
        tiny("sparse", offload).prefill([prompt(200)]).cache._contents.storage
        for offload in (False, True)
    )
    ours, theirs = (
        storage.held_by(0)["pages"].movedim(1, 3).flatten(3, 4) for storage in (offloaded, resident)
    )
    assert offloaded.tensors["pages"].is_pinned() if torch.cuda.is_available() else ours.is_cpu
    assert torch.equal(ours[..., :200, :], theirs[..., :200, :].cpu())


def test_a_continued_offloaded_prefill_gathers_what_is_held(monkeypatch):
    cache, used = tiny("sparse", True).prefill([prompt(200)]).cache, []
    tiny("sparse", True).prefill([[1]], cache=cache)  # a plan's first call also rehearses it
    monkeypatch.setattr(
        Kernels, "__getitem__", lambda self, one: used.append(one.name) or self.functions[one.name]
    )
    tiny("sparse", True).prefill([[1]], cache=cache)
    assert used.count("gather_pages") == used.count("store_pages") == 2


def test_dropping_a_cache_frees_it_without_the_garbage_collector():
    gc.collect()
    gc.disable()
    try:
        cache = tiny("infinigen", True).prefill([prompt(100)]).cache
        pages, pinned = weakref.ref(cache._contents.storage.tensors["pages"]), pinned_bytes()
        del cache
        assert pages() is None
        assert pinned_bytes() < pinned or not torch.cuda.is_available()  # a CPU pins nothing
    finally:
        gc.enable()


def test_infinigen_decomposes_on_one_thread_and_gives_the_others_back(monkeypatch):
    used = []

    def eigh(matrices, decompose=torch.linalg.eigh):
        used.append(torch.get_num_threads())
        return decompose(matrices)

    monkeypatch.setattr(torch.linalg, "eigh", eigh)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        nosa_tune.load("tiny", method="infinigen", offload=True, calibration=prompt(99))
        assert (used, torch.get_num_threads()) == ([1], 2)
    finally:
        torch.set_num_threads(before)


def test_infinigen_keeps_the_keys_in_the_channels_that_its_first_queries_use_most(monkeypatch):
    queries = []
    for kind in (Calibration, InfiniGenPrefill):

        def record(self, layer, rows, q, *others, observe=kind.observe):
            queries.extend([q.float().unflatten(1, (2, -1))] * (layer == 0))
            observe(self, layer, rows, q, *others)

        monkeypatch.setattr(kind, "observe", record)
    model = nosa_tune.load(
        "tiny", method="infinigen", offload=True, calibration=prompt(300, seed=5)
    )
    cache = model.prefill([prompt(150)]).cache
    model.prefill([prompt(100, seed=1)], cache=cache)
    calibration, *_, first_call = queries  # the second call reads all 250 tokens

    for head in range(2):
        vectors = torch.linalg.svd(calibration[:, head].mean(1).cpu().double()).Vh.T.float()
        channels = cache._contents.storage.tensors["channels"][0, 0, head].float().cpu()
        match, which = (vectors.T @ channels).abs().max(0)
        assert match.min() > 0.99
        weights = (first_call[:, head].cpu() @ vectors).abs().sum((0, 1))
        assert len(set(which.tolist())) == 32
        assert weights[which].min() >= 0.99 * weights.topk(32).values[-1]
        kv = cache._contents.storage.view(0)
        keys, partial = (
            kv.read(part.to(kv.bias.device), 0, 250)[:, head].float().cpu()
            for part in (kv.k, kv.summaries)
        )
        assert relative_error(partial, keys @ channels) < 5e-3


@pytest.mark.gpu
@pytest.mark.parametrize("method", METHODS)
def test_continuing_through_the_tuned_kernels_at_length(golden_folder, method):
    options = {"method": method, "indexer": golden_folder / "indexer/ckpt.pt"}
    model, ids = nosa_tune.load(golden_folder, offload=True, **options), prompt(40000)
    cache = model.prefill([ids[:20011]]).cache
    whole = nosa_tune.load(golden_folder, **options).prefill([ids], logits_to_keep=64).logits
    continued = model.prefill([ids[20011:]], cache=cache, logits_to_keep=64).logits
    # The golden test's bounds.
    assert_same_logits(continued, whole, 0.02 if method == "dense" else 0.06)


@pytest.mark.gpu
def test_a_pinned_cache_takes_its_own_size_of_host_memory_and_gives_it_back():
    model, process = tiny("sparse", True), psutil.Process()
    model.prefill([[1]])
    gc.collect()
    before, size = process.memory_info().rss, 3 * 393216 * 2 * 2 * 2 * 64 * 2
    cache = model.new_cache(batch=3, max_len=393216)
    assert size <= process.memory_info().rss - before <= 1.1 * size
    del cache
    assert process.memory_info().rss - before <= 0.1 * size
