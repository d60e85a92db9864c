"""Batches, padding and kept positions."""

import numpy as np
import pytest
import torch
import triton

import nosa_tune
from nosa_tune.attention import dense
from nosa_tune.engine import wave
from tests.support.models import assert_same_logits, prompt, tiny

pytestmark = pytest.mark.usefixtures("references")
PROMPTS = [prompt(length, seed) for seed, length in enumerate((507, 9, 64, 450))]


def alone(ids, method="sparse"):
    return tiny(method).prefill([ids], logits_to_keep=0).logits[0]


@pytest.mark.parametrize("method", ["dense", "sparse", "sparda"])
def test_a_ragged_batch_gives_each_prompt_its_own_logits(method):
    output = tiny(method).prefill(PROMPTS, logits_to_keep=9)
    assert output.logits.dtype == torch.float32
    assert output.cache.lengths == [507, 9, 64, 450]
    assert output.random_weights
    for logits, ids in zip(output.logits, PROMPTS, strict=True):
        assert_same_logits(logits, alone(ids, method)[-9:])


@pytest.mark.parametrize("offload", [False, True])
def test_a_batch_of_several_waves(monkeypatch, offload):
    whole = tiny().prefill(PROMPTS, logits_to_keep=9).logits
    monkeypatch.setattr(wave, "WAVE_TOKENS", 500)
    assert len(wave.split_into_waves(list(map(len, PROMPTS)))) == 3
    assert_same_logits(tiny("sparse", offload).prefill(PROMPTS, logits_to_keep=9).logits, whole)


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_is_ignored_even_if_it_is_no_token(side):
    rows = [torch.tensor(ids) for ids in PROMPTS]
    padded = torch.nn.utils.rnn.pad_sequence(
        rows, batch_first=True, padding_value=-100, padding_side=side
    )
    mask = padded >= 0
    assert torch.equal(
        tiny().prefill(padded, attention_mask=mask).logits, tiny().prefill(PROMPTS).logits
    )
    everything = tiny().prefill(padded, attention_mask=mask.long(), logits_to_keep=0).logits.cpu()
    assert not everything[~mask].any()
    assert_same_logits(everything[mask], torch.cat(list(map(alone, PROMPTS))).cpu())


def test_dense_attention_shared_between_sdpa_and_the_kernel(monkeypatch):
    prompts, lengths, sdpa = [*PROMPTS, prompt(256)], [], dense.cudnn_attention
    want = tiny("dense").prefill(prompts, logits_to_keep=9).logits
    monkeypatch.setitem(dense.CUDNN_FROM, tiny().device.type, 100)
    monkeypatch.setattr(
        dense, "cudnn_attention", lambda q, *others: lengths.append(len(q)) or sdpa(q, *others)
    )
    assert_same_logits(tiny("dense").prefill(prompts, logits_to_keep=9).logits, want)
    assert lengths == [384, 384, 256]


def test_positions_may_repeat_be_unordered_and_count_from_the_end():
    positions = [400, 0, -1, 401, 400, 63]
    logits = tiny().prefill([PROMPTS[0], PROMPTS[3]], logits_to_keep=torch.tensor(positions)).logits
    assert_same_logits(
        logits, torch.stack([alone(PROMPTS[0])[positions], alone(PROMPTS[3])[positions]])
    )


def test_tensors_arrays_and_lists_are_alike():
    ids = PROMPTS[2]
    forms = (
        torch.tensor([ids], dtype=torch.int32),
        np.array([ids], np.uint16),
        [torch.tensor(ids)],
        (tuple(ids),),
    )
    for form in forms:
        assert torch.equal(tiny().prefill(form).logits, tiny().prefill([ids]).logits)


def test_autocast_and_inference_mode_change_nothing():
    plain = tiny().prefill([PROMPTS[2]], logits_to_keep=4).logits
    with torch.autocast(tiny().device.type, torch.float16), torch.inference_mode():
        output = tiny().prefill([PROMPTS[2]], logits_to_keep=4)
    assert torch.equal(output.logits, plain)
    assert tiny().prefill([[1]], cache=output.cache).cache.lengths == [65]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"input_ids": [[1], []]}, "prompt 1 is empty"),
        ({"input_ids": []}, "no sequences"),
        ({"input_ids": "text"}, "token ids"),
        ({"input_ids": [1, 2, 3]}, "wrap a single prompt"),
        ({"input_ids": torch.tensor([1, 2, 3])}, r"\[batch, length\]"),
        ({"input_ids": [[1, 512]]}, "512 in prompt 0 is outside the vocabulary"),
        ({"input_ids": [[-1]]}, "outside the vocabulary"),
        ({"input_ids": [[1.5]]}, "must be integers"),
        ({"input_ids": [[1, 2]], "attention_mask": [[0, 0]]}, "prompt 0 is empty"),
        ({"input_ids": [[1, 2, 3]], "attention_mask": [[1, 0, 1]]}, "one run of ones"),
        ({"input_ids": [[1, 2]], "attention_mask": [[1]]}, "same"),
        ({"input_ids": [[1, 2]], "logits_to_keep": 3}, "shortest prompt has 2"),
        ({"input_ids": [[1, 2]], "logits_to_keep": -1}, "logits_to_keep"),
        ({"input_ids": [[1, 2]], "logits_to_keep": torch.tensor([2])}, "position 2"),
        ({"input_ids": np.ones((1, 4 * 2**20 + 1), np.int8)}, "above the limit"),
    ],
)
def test_bad_input_is_refused_with_its_cause(arguments, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        tiny().prefill(**arguments)
    assert isinstance(caught.value, nosa_tune.NosaTuneError)


@pytest.mark.slow
def test_a_job_that_cannot_fit_is_refused_with_its_size_and_a_remedy():
    with pytest.raises(
        nosa_tune.CapacityError, match=r"needs [\d.]+ GiB .* for the cache.*fewer or shorter"
    ):
        tiny().new_cache(batch=4096, max_len=2**20)
    with pytest.raises(nosa_tune.CapacityError, match="lower logits_to_keep"):
        tiny().prefill([[1]] * 64, logits_to_keep=torch.zeros(2**21, dtype=torch.int8))


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["dense", "sparse", "sparda"])
def test_a_new_length_compiles_nothing_once_its_bucket_is_warm(golden_folder, monkeypatch, method):
    model = nosa_tune.load(
        golden_folder, method=method, offload=True, indexer=golden_folder / "indexer/ckpt.pt"
    )
    compiled = []
    model.prefill([prompt(12288), prompt(9000)])
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **call: compiled.append(call["repr"])
    )
    for lengths in ([8193, 1], [10001, 77], [12000, 12001]):
        model.prefill(list(map(prompt, lengths)))
    assert not compiled
