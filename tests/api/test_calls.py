"""Generation's controls, scoring, and what a cache keeps from call to call."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import get_ident

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import nosa_tune
from nosa_tune.api import turns
from nosa_tune.checkpoint.text_stream import TextStream
from nosa_tune.engine import engine, warming, wave
from nosa_tune.engine.engine import Engine
from nosa_tune.engine.request import Ending, Request
from nosa_tune.engine.sampling import Sampling
from nosa_tune.kernel_templates.cache.pinned import pinned_bytes
from nosa_tune.models.weights import Weights
from tests.checkpoint.test_text import byte_level
from tests.support.kernels import DEVICE, ON_GPU
from tests.support.models import assert_same_logits, prompt, tiny

pytestmark = pytest.mark.usefixtures("references")
NEAR = 0.05 if ON_GPU else 1e-4  # for a typical log-probability


def logprobs_by_prefill(model, context, continuation):
    logits = model.prefill([context + continuation], logits_to_keep=len(continuation) + 1).logits[
        0, :-1
    ]
    return logits.log_softmax(1)[range(len(continuation)), continuation].cpu()


def assert_near(got, want, near=NEAR):
    assert (torch.as_tensor(got).cpu() - want).abs().quantile(0.8 if ON_GPU else 1.0) < near


@pytest.mark.slow
@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("method", ["dense", "sparse", "sparda"])
def test_200_steps_in_several_calls_equal_prefill(method, offload):
    assert_calls_equal_prefill(tiny(method, offload), tiny(method), NEAR)


def assert_calls_equal_prefill(model, reference, near):
    held, logprobs = [prompt(700), prompt(450, seed=1)], [[], []]
    cache, starts, decoders = model.new_cache(batch=2, max_len=1000), [700, 450], []
    model.prefill(held, cache=cache)
    for seed, counts in enumerate(([1, 1], [140, 150], None, [90, 3], [110, 197])):
        if counts is None:  # back past blocks that the pool holds
            cache.truncate(starts := [520, 440])
            held, logprobs = (
                [ids[:start] for ids, start in zip(held, starts, strict=True)],
                [[], []],
            )
            continue
        for token in model.stream(
            cache=cache, max_new_tokens=counts, temperature=1.0, seed=seed, stop_ids=[]
        ):
            held[token.sequence].append(token.id)
            logprobs[token.sequence].append(token.logprob)
        decoders.append(model.runner.decoders.get(cache._contents))
    assert cache.lengths == [720, 640]
    assert decoders == [None, *[decoders[1]] * 3]
    for ids, start, got in zip(held, starts, logprobs, strict=True):
        assert_near(got, logprobs_by_prefill(reference, ids[:start], ids[start:]), near)


@pytest.mark.parametrize("method", ["sparse", "infinigen"])
def test_generating_after_a_prefill_reads_and_copies_nothing(monkeypatch, method):
    model = tiny(method, True)
    output = model.prefill([prompt(2100)])
    likeliest, pinned, layers = (
        output.logits.argmax().item(),
        pinned_bytes(),
        output.cache._contents.storage.tensors,
    )
    output.logits.zero_()
    monkeypatch.setattr(Engine, "read", None)
    monkeypatch.setattr("nosa_tune.engine.runner.Runner._compile", lambda *_: None)
    tokens = model.stream(cache=output.cache, max_new_tokens=256)
    assert next(tokens).id == likeliest
    assert not model.runner.decoders.get(output.cache._contents)
    next(tokens)
    assert (pinned_bytes() <= pinned, output.cache._contents.storage.tensors is layers) == (
        True,
        True,
    )


def test_a_stream_that_is_left_keeps_what_it_gave():
    model, held = tiny("sparse", True), [prompt(400), prompt(9)]
    cache = model.prefill(held).cache
    for count, token in enumerate(model.stream(cache=cache), 1):
        held[token.sequence].append(token.id)
        if count == 7:
            break
    assert cache.lengths == [404, 12]
    assert_same_logits(
        model.prefill([[1], [1]], cache=cache).logits,
        model.prefill([[*ids, 1] for ids in held]).logits,
    )


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_stream_that_is_left_but_kept_is_ended_by_the_next_call(monkeypatch, elsewhere):
    monkeypatch.setattr(turns, "PATIENCE_SECONDS", 0.05)
    cache = tiny().prefill([prompt(9)]).cache
    stream = tiny().stream(cache=cache)
    given = [next(stream).id for _ in range(3)]
    assert cache.lengths == [12]
    with ThreadPoolExecutor(1) as thread:
        call = partial(tiny().generate, cache=cache, max_new_tokens=2)
        [more] = thread.submit(call).result() if elsewhere else call()
    assert [given + more] == tiny().generate([prompt(9)], max_new_tokens=5)
    with pytest.raises(nosa_tune.InputError, match="another call used its cache"):
        next(stream)
    assert cache.lengths == [14]


def test_a_stream_may_pass_between_threads_and_other_threads_wait_for_it():
    cache = tiny().prefill([prompt(9)]).cache
    stream = tiny().stream(cache=cache, max_new_tokens=20)
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        given = [first.submit(next, stream).result().id]
        later = second.submit(tiny().generate, cache=cache, max_new_tokens=2)
        given += [token.id for token in stream]
    assert [given + later.result()[0]] == tiny().generate([prompt(9)], max_new_tokens=22)


@pytest.mark.slow
def test_sparse_attention_on_the_cpu_costs_each_token_about_the_same():
    def flops(length):
        with FlopCounterMode(display=False) as counter:
            nosa_tune.load("tiny", device="cpu").prefill([prompt(length)])
        return counter.get_total_flops() / length

    assert flops(8000) < 1.5 * flops(2000)


def test_top_k():
    logits = torch.tensor([0.1, 0.6, 0.3], device=DEVICE).log().expand(20000, 3)
    drawn = Sampling(DEVICE, temperature=1, seed=0, top_k=2)(logits).bincount(minlength=3) / len(
        logits
    )
    assert drawn.tolist() == pytest.approx([0, 2 / 3, 1 / 3], abs=0.012)


@settings(max_examples=400)
@given(
    st.lists(st.integers(2, 14), min_size=1, max_size=14),
    st.lists(st.text("a \né", min_size=1, max_size=3), max_size=2),
)
def test_a_sequence_ends_with_the_first_token_that_completes_a_stop_string(ids, stops):
    tokenizer = byte_level()
    ending, pieces = (
        Ending(Request([len(ids)], None, frozenset(), stops, None), 0, TextStream(tokenizer, [])),
        [],
    )
    while not ending.reached:
        pieces.append(ending.text_of(ids[len(pieces)]))
    texts = [tokenizer.decode(ids[:count]) for count in range(1, len(ids) + 1)]
    count = next(
        (at for at, text in enumerate(texts, 1) if any(stop in text for stop in stops)), len(ids)
    )
    whole = texts[count - 1]
    assert len(pieces) == count
    assert (
        "".join(pieces)
        == whole[: min((whole.find(stop) for stop in stops if stop in whole), default=None)]
    )


def test_ragged_pairs_are_scored_a_few_positions_at_a_time(monkeypatch):
    contexts, continuations = (
        [prompt(500), [3], prompt(40), [1]],
        [prompt(70, 1), prompt(30, 2), [], prompt(5)],
    )
    want = [
        logprobs_by_prefill(tiny(), *pair) for pair in zip(contexts, continuations, strict=True)
    ]
    rows, logits = [], Weights.logits
    monkeypatch.setattr(engine, "LOGIT_ROWS", 16)
    monkeypatch.setattr(wave, "WAVE_TOKENS", 610)
    monkeypatch.setattr(
        Weights, "logits", lambda *arguments: rows.append(len(arguments[2])) or logits(*arguments)
    )
    got = tiny().score(contexts, continuations)
    assert (list(map(len, got)), max(rows)) == ([70, 30, 0, 5], 16)
    assert_near(torch.cat(got), torch.cat(want))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"top_k": 3}, "needs a temperature"),
        ({"top_k": 0, "temperature": 1}, "top_k"),
        ({"max_new_tokens": [1, 2]}, "2 lengths"),
        ({"stop": [""]}, "none of them empty"),
        ({"stop": "x"}, "needs a tokenizer"),
    ],
)
def test_a_stream_refuses_bad_options_when_it_is_made(options, cause):
    with pytest.raises(nosa_tune.InputError, match=cause):
        tiny().stream([[1]], **options)


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["dense", "sparse", "infinigen", "sparda"])
def test_another_length_or_limit_compiles_nothing_and_memory_stays_flat(
    golden_folder, monkeypatch, method
):
    model = nosa_tune.load(
        golden_folder, method=method, offload=True, indexer=golden_folder / "indexer/ckpt.pt"
    )
    compiled, memory = [], []
    model.generate([prompt(7000)], max_new_tokens=2, stop_ids=[])
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **call: compiled.append(call["repr"])
    )
    for length, count in [(6145, 3), (8192, 130), (7777, 17), (8191, 2)] * 5:
        model.generate([prompt(length)], max_new_tokens=count, stop_ids=[])
        memory.append((torch.cuda.memory_allocated(), pinned_bytes()))
    assert not compiled
    assert all(later <= first for first, later in zip(memory[3], memory[-1], strict=True))


@triton.jit
def _mark(out):
    tl.store(out, 1.0)


@pytest.mark.gpu
def test_kernels_compile_in_threads_but_are_bound_to_their_launchers_in_the_callers(monkeypatch):
    compiled, bound, out = [], [], torch.zeros(1, device=DEVICE)
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **_: compiled.append(get_ident())
    )
    monkeypatch.setattr(
        triton.knobs.runtime, "kernel_load_start_hook", lambda *_: bound.append(get_ident())
    )
    with warming.compiling(out.device):
        _mark[(1,)](out)
    assert out.item() == 0
    _mark[(1,)](out)
    assert (out.item(), bound, len(compiled)) == (1, [get_ident()], 1)
    assert compiled != bound
