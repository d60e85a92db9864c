"""Decode, against prefill.

On the CPU the references compute, except where a test says that it launches.
"""

import gc
import json
import weakref

import pytest
import torch

import nosa_tune
from nosa_tune import InputError
from nosa_tune.dispatch.kernels import Kernels
from nosa_tune.engine.decode import SelectingDecode
from nosa_tune.engine.decoder import Decoder, step_blocks
from nosa_tune.engine.methods.infinigen import InfiniGenDecode
from nosa_tune.engine.prefill import Prefill
from nosa_tune.engine.sampling import Sampling
from nosa_tune.search.core.checking import relative_error
from tests.support import checkpoints, oracle
from tests.support.kernels import DEVICE, ON_GPU
from tests.support.models import assert_same_logits, prompt, tiny

pytestmark = pytest.mark.usefixtures("references")
FULL = 6 * 64  # the tokens that tiny's budget covers


def decode(model, prompts, starts, steps, *, launch=ON_GPU, pool_blocks=None):
    """Prefills each prompt up to its start, and then feeds it its own next tokens.

    Unwritten slots hold NaN.
    """
    cache = model.new_cache(batch=len(prompts), max_len=max(starts) + steps)
    for tensor in cache._contents.storage.tensors.values():
        tensor.fill_(torch.nan)
    model.prefill([ids[:start] for ids, start in zip(prompts, starts, strict=True)], cache=cache)
    kernels = Kernels(model.plan(max(starts), batch=len(prompts), phase="decode"), launch=launch)
    decoder = Decoder(
        model.engine, kernels, cache._contents.storage, step_blocks(max(starts), steps), pool_blocks
    )
    fed = torch.tensor(
        [ids[start : start + steps] for ids, start in zip(prompts, starts, strict=True)],
        device=DEVICE,
    )
    return torch.stack([decoder(tokens).clone() for tokens in fed.T], 1), decoder


def without_graphs(monkeypatch):
    monkeypatch.setattr("nosa_tune.engine.decoder.captured", lambda run, device: (run(), run)[1])


def prefilled(model, prompts, starts, steps):
    return model.prefill(
        [ids[: start + steps] for ids, start in zip(prompts, starts, strict=True)],
        logits_to_keep=steps,
    )


@pytest.mark.slow
@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("method", ["dense", "sparse", "sparda"])
def test_200_steps_give_the_logits_of_prefill(method, offload):
    prompts, starts = [prompt(1100, seed) for seed in range(3)], [1, FULL - 70, 833]
    logits, _ = decode(tiny(method, offload), prompts, starts, 200)
    for got, want in zip(logits, prefilled(tiny(method), prompts, starts, 200).logits, strict=True):
        assert_same_logits(got, want)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "offload"),
    [("dense", True), ("sparse", False), ("infinigen", True), ("sparda", True)],
)
def test_the_kernels_take_the_steps_that_the_references_do(monkeypatch, method, offload):
    """The first sequence opens a block just as its budget is full, and the second completes a
    block's importance.
    """
    model, prompts, starts = (
        tiny(method, offload),
        [prompt(900, seed) for seed in range(2)],
        [FULL - 1, 782],
    )
    got, launched = decode(model, prompts, starts, 3, launch=True)
    # The references wait for the GPU, and need the cache on their own device.
    without_graphs(monkeypatch)
    want, computed = decode(tiny(method, offload and not ON_GPU), prompts, starts, 3, launch=False)
    assert_same_logits(got, want)
    for ours, theirs in zip(*map(written_by_steps, (launched, computed)), strict=True):
        assert relative_error(ours.to(DEVICE), theirs.to(DEVICE)) < (0.02 if ON_GPU else 1e-4)
    if not ON_GPU:
        assert launched.pages_fetched() == computed.pages_fetched()


def written_by_steps(decoder):
    """What three steps have added to the storage, for a last sequence that had 782 tokens."""
    torch.get_device_module(DEVICE).synchronize()
    storage = decoder.attention.storage
    layers = [storage.view(layer, *storage.first_entries[-2:]) for layer in range(2)]
    written = [
        part[12, :, 14:17]
        for kv in layers
        for part in (kv.k, kv.v, kv.bias, kv.summaries)
        if part is not None
    ]
    if decoder.attention.backend.selects:  # or its prefill makes no windows
        written += [part[12, :, 0] for kv in layers for part in (kv.windows, kv.importance)]
    assert all(tensor.isfinite().all() for tensor in written)
    return written


@pytest.mark.slow
@pytest.mark.parametrize("budget", ["2,1,1,0", "5,4,1,0", "7,1,2,2", "10000000,500,16,1"])
def test_budgets(budget):
    model, prompts = nosa_tune.load("tiny", offload=True, budget=budget), [prompt(800)]
    assert_same_logits(
        decode(model, prompts, [703], 2, launch=True)[0], prefilled(model, prompts, [703], 2).logits
    )


@pytest.mark.gpu
@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("method", ["dense", "sparse", "sparda"])
def test_200_steps_in_nosas_shape_at_length(golden_folder, method, offload):
    model = nosa_tune.load(
        golden_folder, method=method, offload=offload, indexer=golden_folder / "indexer/ckpt.pt"
    )
    prompts, starts = (
        [prompt(32000, seed) for seed in range(2)],
        [64 * model.budget.total - 70, 31003],
    )
    got, want = (
        decode(model, prompts, starts, 200)[0],
        prefilled(model, prompts, starts, 200).logits,
    )
    # The bounds of the golden test.
    assert_same_logits(got, want, 0.02 if method == "dense" else 0.06)


@pytest.mark.parametrize("offload", [False, True])
def test_infinigen_attends_to_the_blocks_that_its_speculation_gives(monkeypatch, offload):
    """Each head's query is speculated apart, in plain PyTorch, from what the last layer saw."""
    model, seen, checked = tiny("infinigen", offload), {}, []
    projection, attend = InfiniGenDecode.projection, SelectingDecode.attend

    def noting(self, layer):
        def project(kernels, x, norm):
            seen[layer] = torch.nn.functional.rms_norm(
                x.float(), x.shape[1:], norm.weight.float(), norm.eps
            )
            return projection(self, layer)(kernels, x, norm)

        return project

    def checking(self, layer, q, forecasts, out):
        attend(self, layer, q, forecasts, out)
        if layer == 1:
            rows, kv = self.step.positions.long(), self.storage.view(1)
            k, v, bias = (
                kv.read(x.to(DEVICE), 0, int(rows) + 1).float() for x in (kv.k, kv.v, kv.bias)
            )
            first, second = (
                (seen[0] @ self.weights.layers[1].projections.weight[:512].float().T)
                .view(2, 4, 64)
                .chunk(2, 2)
            )
            cos, sin = self.shape.rope.on(DEVICE)(rows, None).chunk(2, 1)
            guess = torch.cat([first * cos - second * sin, second * cos + first * sin], 2)
            channels = self.storage.tensors["channels"][1, 0].float()
            by_token = torch.einsum("ghc,gtc->gt", guess @ channels, k.transpose(0, 1) @ channels)
            scores = oracle.pool(by_token.unfold(1, 16, 16).amax(2), -(-len(k) // 64))
            cis = bias * torch.log(torch.tensor(2.0))
            want = oracle.attend(
                q.float(), k, v, cis, oracle.select(scores[:, None], cis, rows, model.budget), rows
            )
            checked.append(((out - want).norm() / want.norm()).item())

    monkeypatch.setattr(InfiniGenDecode, "projection", noting)
    monkeypatch.setattr(SelectingDecode, "attend", checking)
    without_graphs(monkeypatch)
    decode(model, [prompt(900)], [600], 200)
    assert len(checked) == 200
    # In bfloat16 a few picks are nearly tied.
    assert sorted(checked)[180] < 5e-3 if ON_GPU else max(checked) < 1e-4


@pytest.mark.parametrize(("free_pools", "slots"), [(4, 12), (3.9, 6)])
def test_the_default_pool_is_twice_the_budget_if_memory_is_plentiful(
    monkeypatch, free_pools, slots
):
    model = tiny("sparse", True)
    cache = model.new_cache(max_len=1000)
    roomy_bytes = model.engine.shape.layers * 12 * cache._contents.storage.layout.block_bytes
    monkeypatch.setattr(
        "nosa_tune.engine.pool_size.free_bytes", lambda device: free_pools * roomy_bytes
    )
    model.generate([prompt(900)], max_new_tokens=3, cache=cache)
    assert {pool.slots for pool in model.runner.decoders[cache._contents].pools} == {slots}


def test_only_missing_blocks_are_fetched_and_the_least_recently_used_go(monkeypatch):
    wanted, select = [], SelectingDecode.select

    def noting(self, layer, scores):
        selected = select(self, layer, scores)
        wanted.append((selected[0].blocks[0].tolist(), self.pool(layer).held[0].tolist()))
        return selected

    monkeypatch.setattr(SelectingDecode, "select", noting)
    without_graphs(monkeypatch)
    results = {}
    for size in (6, 9):
        wanted.clear()
        logits, decoder = decode(tiny("sparse", True), [prompt(1700)], [1600], 40, pool_blocks=size)
        misses = 0
        for layer, head in ((layer, head) for layer in range(2) for head in range(2)):
            before, last_used = set(), {}
            for step, (listed, held) in enumerate(wanted[layer::2]):
                # The last is a recent block.
                blocks, after = set(listed[head][:-1]), set(held[head]) - {-1}
                last_used |= dict.fromkeys(blocks, step)
                assert blocks <= after <= before | blocks
                assert len(after) == min(len(before | blocks), size - 2)
                assert all(
                    last_used[gone] <= last_used[kept] for gone in before - after for kept in after
                )
                misses, before = misses + len(blocks - before), after
        assert decoder.pages_fetched() == misses
        results[size] = logits, misses
    assert torch.equal(results[6][0], results[9][0])
    assert results[9][1] < results[6][1]


def greedy(model, ids, count):
    """By a prefill for each token."""
    for _ in range(count):
        ids = [*ids, model.prefill([ids]).logits.argmax().item()]
    return ids[-count:]


@pytest.mark.skipif(
    ON_GPU, reason="in bfloat16, rounding can change the likeliest of random logits"
)
def test_each_sequence_of_a_ragged_batch_stops_at_its_own_end_token():
    model, prompts, heard = (
        tiny("sparse", True),
        [prompt(400), prompt(7, seed=1), prompt(60, seed=2)],
        [],
    )
    alone = [greedy(model, ids, 8) for ids in prompts]
    stops = [alone[0][2], alone[2][0]]
    want = [
        ids[: 1 + next((at for at, token in enumerate(ids) if token in stops), 7)] for ids in alone
    ]
    assert len(set(map(len, want))) == 3
    cache = model.new_cache(batch=3, max_len=64)
    got = model.generate(
        prompts, max_new_tokens=8, stop_ids=stops, cache=cache, on_token=lambda *t: heard.append(t)
    )
    assert (
        got == want == [[token for whose, token in heard if whose == index] for index in range(3)]
    )
    whole = [ids + new + [5] for ids, new in zip(prompts, got, strict=True)]
    assert_same_logits(model.prefill([[5]] * 3, cache=cache).logits, model.prefill(whole).logits)


@pytest.mark.skipif(
    ON_GPU, reason="in bfloat16, rounding can change the likeliest of random logits"
)
@pytest.mark.parametrize("method", ["dense", "sparda"])
def test_a_cache_continues_a_prefill_and_a_generation(method):
    model, ids = tiny(method, True), prompt(450)
    [want] = model.generate([ids], max_new_tokens=12)
    cache = model.prefill([[*ids, 1, 2, 3]]).cache
    cache.truncate(450)
    first, second = (model.generate(cache=cache, max_new_tokens=count)[0] for count in (5, 7))
    assert first + second == want
    assert cache.lengths == [462]
    cache.truncate(440)
    assert model.generate([ids[440:]], cache=cache, max_new_tokens=12) == [want]


def test_an_error_midway_leaves_the_cache_as_it_was():
    model, ids = tiny("sparse", True), prompt(500)
    cache, tokens = model.prefill([ids[:450]]).cache, iter(range(20))
    for input_ids in (None, [[1, 2]]):
        with pytest.raises(StopIteration):
            model.generate(input_ids, cache=cache, on_token=lambda *_: next(tokens))
        assert cache.lengths == [450]
    assert_same_logits(model.prefill([ids[450:]], cache=cache).logits, model.prefill([ids]).logits)


def test_a_generation_frees_its_cache_without_the_garbage_collector(monkeypatch):
    storages, finish = [], Prefill.finish
    monkeypatch.setattr(
        Prefill,
        "finish",
        lambda self, *rest: (storages.append(weakref.ref(self.wave.storage)), finish(self, *rest)),
    )
    gc.disable()
    try:
        tiny("sparda", True).generate([prompt(70)], max_new_tokens=3)
        assert {storage() for storage in storages} == {None}
    finally:
        gc.enable()


def test_a_seed_repeats_a_sample():
    draws = [
        tiny().generate([[1, 2]], max_new_tokens=6, temperature=1.0, top_p=0.9, seed=seed)
        for seed in (1, 1, 2)
    ]
    assert draws[0] == draws[1] != draws[2]


@pytest.mark.parametrize(
    ("temperature", "top_p", "chances"),
    [
        (1, 1, [0.1, 0.6, 0.3]),
        (0.5, 1, [1 / 46, 36 / 46, 9 / 46]),
        (1, 0.7, [0, 2 / 3, 1 / 3]),
        (1e-300, 1, [0, 1, 0]),
    ],
)
def test_tokens_are_drawn_with_the_right_chances(temperature, top_p, chances):
    logits = torch.tensor([0.1, 0.6, 0.3], device=DEVICE).log().expand(20000, 3)
    drawn = Sampling(DEVICE, temperature=temperature, top_p=top_p, seed=0)(logits).bincount(
        minlength=3
    ) / len(logits)
    assert drawn.tolist() == pytest.approx(chances, abs=0.012)


def test_a_seed_gives_the_tokens_that_multinomial_draws():
    logits = torch.randn(64, 500, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    expected = (
        (logits.double() / 0.7)
        .softmax(1)
        .multinomial(1, generator=torch.Generator(DEVICE).manual_seed(5))
    )
    assert Sampling(DEVICE, temperature=0.7, seed=5)(logits).tolist() == expected[:, 0].tolist()


def test_the_checkpoints_end_tokens_stop_a_generation(tmp_path):
    [[first, second]] = tiny().generate([[1, 2]], max_new_tokens=2)
    checkpoints.write(tmp_path, eos_token_id=first)
    assert nosa_tune.load(tmp_path).generate([[1, 2]]) == [[first]]
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [second]}))
    assert nosa_tune.load(tmp_path).generate([[1, 2]]) == [[first, second]]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"input_ids": None}, "needs input_ids, or a cache"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"max_new_tokens": 2**22}, "above the limit"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"temperature": 1, "top_p": 0}, "top_p"),
        ({"top_p": 0.5}, "needs a temperature"),
        ({"stop_ids": [512]}, "outside the vocabulary"),
        ({"stop_ids": ["</s>"]}, "a stop token"),
        ({"pool_blocks": 5}, "at least 6"),
    ],
)
def test_bad_options_are_refused_before_any_work(monkeypatch, options, cause):
    monkeypatch.setattr("nosa_tune.engine.engine.Engine.read", None)
    with pytest.raises(InputError, match=cause):
        tiny("sparse", True).generate(**{"input_ids": [[1]]} | options)


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["dense", "sparse", "infinigen", "sparda"])
def test_later_steps_are_one_graph_and_never_wait_for_the_gpu(monkeypatch, method):
    _, decoder = decode(tiny(method, True), [prompt(600)], [500], 2)
    tokens = torch.ones(1, dtype=torch.int64, device=DEVICE)
    monkeypatch.setattr(Kernels, "__getitem__", None)
    torch.cuda.set_sync_debug_mode("error")
    try:
        logits = decoder(tokens)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert logits.isfinite().all()
