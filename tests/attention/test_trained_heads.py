"""The kernels on SmolLM2's own q, k and v, whose channels and logits are far less even than random
ones.
"""

from pydoc_data.topics import topics

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import nosa_tune
from tests.attention.test_adaptive import CONFIGS, check_adaptive
from tests.attention.test_eight_bits import ALGORITHMS
from tests.support.kernels import DEVICE, DTYPE, ON_GPU, check_against_oracle

pytestmark = [pytest.mark.slow, pytest.mark.hub]
NAME, LENGTH = "HuggingFaceTB/SmolLM2-135M-Instruct", 8191 if ON_GPU else 1023
START, LAYERS = LENGTH - (2000 if ON_GPU else 140), [0, 15, 29] if ON_GPU else [15]


@pytest.fixture(scope="module")
def ids():
    return AutoTokenizer.from_pretrained(NAME)(topics["specialnames"]).input_ids[:LENGTH]


@pytest.fixture(scope="module")
def heads(ids):
    """Each layer's q, k and v after RoPE, and a cis of zero."""
    layers, attend = [], torch.nn.functional.scaled_dot_product_attention

    def recording(q, k, v, *arguments, **options):
        kv = (one[:, :: len(one[0]) // 3] for one in (k, v))  # which transformers may have repeated
        layers.append([one[0].transpose(0, 1).contiguous() for one in (q, *kv)])
        return attend(q, k, v, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(torch.nn.functional, "scaled_dot_product_attention", recording)
        AutoModelForCausalLM.from_pretrained(NAME, dtype=DTYPE).to(DEVICE).model(
            torch.tensor([ids], device=DEVICE)
        )
    return [(*one, torch.zeros(LENGTH, 3, device=DEVICE)) for one in layers]


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("algorithm", ["block_tail", "mixed"])
def test_8_bits_and_coarse_normalisers(heads, layer, algorithm):
    check_against_oracle(
        [heads[layer]], nosa_tune.Budget.parse("8,5,2,1"), ALGORITHMS[algorithm], [START], bits=8
    )


@pytest.mark.usefixtures("low_floor")
@pytest.mark.parametrize("layer", LAYERS)
def test_adaptive(heads, layer):
    dropped = check_adaptive([heads[layer]], [START], 0.3, CONFIGS[-1])
    assert dropped or layer == 0  # whose attention is broad


@pytest.mark.usefixtures("references")
def test_8_bits_keep_the_divergence_under_a_hundredth(ids):
    exact, narrow = (
        nosa_tune.load(NAME, attention_bits=bits, dtype="fp16" if ON_GPU else None)
        .prefill([ids], logits_to_keep=512)
        .logits[0]
        .log_softmax(1)
        for bits in (16, 8)
    )
    assert (
        1e-4
        < torch.nn.functional.kl_div(narrow, exact, reduction="batchmean", log_target=True)
        < 0.01
    )
