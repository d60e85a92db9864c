"""FP8, against transformers with the same rounding put into its products."""

import json
from pydoc_data.topics import topics

import pytest
import torch
from safetensors.torch import load, load_file, save_file
from tokenizers import Tokenizer
from torch.nn import functional as F

import nosa_tune
from nosa_tune import Budget, CheckpointError
from nosa_tune.dispatch.dispatcher import Dispatcher
from nosa_tune.engine.methods import METHODS, PUBLISHED
from nosa_tune.kernel_templates.linear.scaled import E4M3, Scaled
from nosa_tune.search.core.checking import relative_error
from nosa_tune.search.plans.layers import logits_error
from nosa_tune.utils.gpu import Gpu
from tests.engine.test_generate import decode
from tests.support import peers
from tests.support.kernels import GPU, ON_GPU
from tests.support.models import prompt
from tests.support.records import winner

pytestmark = pytest.mark.usefixtures("references")
IDS, BUDGET = prompt(520), Budget(total=6, select=4, local=1, init=1)
# Where a last bit differs, a value may round the other way, and that grows from layer to layer.
CLOSE = 0.12 if ON_GPU else 0.06


def rounded(matrix):
    scales = matrix.abs().amax(-1, keepdim=True) / 448
    return (matrix / scales).to(E4M3).float() * scales


def simulated(model):
    for linear in (one for one in model.model.layers.modules() if isinstance(one, torch.nn.Linear)):
        linear.weight.copy_(rounded(linear.weight))
        linear.register_forward_pre_hook(lambda module, inputs: rounded(inputs[0]))
    return model


@pytest.mark.parametrize("family", peers.FAMILIES)
def test_each_family_rounds_just_the_four_products(tmp_path, family):
    theirs, ids = peers.seeded(family, tmp_path)[0], torch.tensor([prompt(40)]).T
    plain, want = theirs(ids).logits, simulated(theirs)(ids).logits
    output = nosa_tune.load(tmp_path, method="dense", quantization="FP8", device="cpu").prefill(ids)
    errors = (output.logits - want).norm(dim=-1) / want.norm(dim=-1)
    assert errors.median() < 1e-5 < 0.01 < relative_error(want, plain)
    assert output.quantization == "fp8"


@pytest.mark.slow
@pytest.mark.parametrize("method", PUBLISHED)
@pytest.mark.parametrize("family", ["qwen2", "qwen3", "minicpm"])
def test_each_method_in_prefill_and_decode(tmp_path, family, method):
    theirs, projections = peers.seeded(family, tmp_path)
    options = {
        "budget": BUDGET,
        "indexer": tmp_path / "indexer.safetensors",
        "calibration": IDS[:100],
    }
    model = nosa_tune.load(tmp_path, method=method, offload=True, quantization="fp8", **options)
    budget = Budget.PAPER if method == "dense" else BUDGET
    want = peers.sparse_logits(
        simulated(theirs), IDS, budget, projections if method == "sparda" else None
    )
    got, steps = model.prefill([IDS], logits_to_keep=0).logits[0], 200 if ON_GPU else 20
    start = (220 if method == "infinigen" else 510) - steps
    assert logits_error(got.cpu(), want) < 2 * CLOSE
    assert (
        logits_error(decode(model, [IDS], [start], steps)[0][0], got[start : start + steps]) < CLOSE
    )
    assert "in fp8" in repr(model)


@pytest.mark.parametrize("size", [0, 1e-40, 1, 1e30])
def test_a_row_of_any_size_has_a_scale(size):
    row = torch.tensor([[1.0, -0.5, 0.0]]) * size
    assert torch.allclose(Scaled.of(row).float(), row, rtol=1e-6, atol=1e-35)


def test_a_quantised_preset_has_the_plain_ones_weights():
    plain, small = (
        nosa_tune.load("tiny", quantization=name).engine.weights for name in (None, "fp8")
    )
    for name, tensor in small.named().items():
        assert isinstance(tensor, Scaled) == ("_proj" in name)
        assert relative_error(tensor.float(), plain.named()[name]) < 0.04


def edit_config(folder, **changes):
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | changes)
    )


def test_a_checkpoint_from_compressed_tensors_keeps_its_bits(tmp_path):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    theirs, _ = peers.seeded("qwen2", tmp_path)
    apply_quantization_config(
        theirs, QuantizationConfig(config_groups={"FP8_DYNAMIC": ["Linear"]}, ignore=["lm_head"])
    )
    for linear in (one for one in theirs.modules() if hasattr(one, "weight_scale")):
        # Which we would not have chosen.
        linear.weight_scale.data = linear.weight.abs().amax(1, keepdim=True) / 400
    compressor = library.ModelCompressor.from_pretrained_model(theirs)
    compressor.compress_model(theirs)
    theirs.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)

    stored = load_file(tmp_path / "model.safetensors")
    ours = nosa_tune.load(tmp_path, quantization="fp8", device="cpu").engine.weights.named()
    widened = nosa_tune.load(tmp_path, device="cpu").engine.weights.named()
    assert sum(isinstance(tensor, Scaled) for tensor in ours.values()) == 21
    for name, (values, scales) in (
        (name, one) for name, one in ours.items() if isinstance(one, Scaled)
    ):
        assert torch.equal(values.view(torch.uint8), stored[name].view(torch.uint8))
        assert torch.equal(scales, stored[f"{name}_scale"])
        assert torch.equal(widened[name], stored[name].float() * scales)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_checkpoint_with_a_scale_for_each_tile(tmp_path, dtype):
    peers.seeded("qwen3", tmp_path)
    tensors, want = load((tmp_path / "model.safetensors").read_bytes()), {}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        rows, columns = tensors[name].shape
        scales = tensors[f"{name}_scale_inv"] = (
            torch.rand(-(-rows // 128), -(-columns // 128)) + 0.5
        ).to(dtype)
        tensors[name] = tensors[name].to(E4M3)
        want[name] = (
            tensors[name].float()
            * torch.kron(scales.float(), torch.ones(128, 128))[:rows, :columns]
        )
    save_file(tensors, tmp_path / "model.safetensors")
    edit_config(
        tmp_path,
        quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128], "fmt": "e4m3"},
    )
    widened, small = (
        nosa_tune.load(tmp_path, device="cpu", quantization=q).engine.weights.named()
        for q in (None, "fp8")
    )
    for name, tensor in want.items():
        assert torch.equal(widened[name], tensor)
        assert torch.equal(small[name].float(), Scaled.of(tensor).float())

    del tensors[f"{name}_scale_inv"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=f"{name} is quantised"):
        nosa_tune.load(tmp_path)


@pytest.mark.parametrize("scheme", ["FP8", "FP8_BLOCK"])
def test_other_fp8_schemes_of_compressed_tensors(tmp_path, scheme):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    theirs, _ = peers.seeded("llama", tmp_path, hidden_size=384, intermediate_size=384)
    exact = {name: tensor.clone() for name, tensor in theirs.state_dict().items()}
    apply_quantization_config(
        theirs, QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    )
    for linear in (one for one in theirs.modules() if hasattr(one, "weight_scale")):
        linear.weight_scale.data = (
            (1 + torch.rand_like(linear.weight_scale)) * linear.weight.abs().max() / 448
        )
    compressor = library.ModelCompressor.from_pretrained_model(theirs)
    compressor.compress_model(theirs)
    theirs.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    edit_config(
        tmp_path,
        quantization_config=settings
        | {"sparsity_config": {"format": "dense", "targets": ["Linear"]}},
    )
    for quantization in (None, "fp8"):
        for name, ours in (
            nosa_tune.load(tmp_path, device="cpu", quantization=quantization)
            .engine.weights.named()
            .items()
        ):
            error = relative_error(ours.float(), exact[name])
            assert 0.01 < error < 0.045 if name.endswith("_proj.weight") else error == 0


def test_one_scale_for_each_matrix_keeps_its_bits(tmp_path):
    peers.seeded("llama", tmp_path)
    tensors = load((tmp_path / "model.safetensors").read_bytes())
    for name in (names := [name for name in tensors if name.endswith("_proj.weight")]):
        tensors |= {name: (tensors[name] * 64).to(E4M3), f"{name}_scale": torch.tensor(1 / 64)}
        tensors[name.replace("weight", "input_scale")] = torch.tensor(0.1)
    save_file(tensors, tmp_path / "model.safetensors")
    edit_config(
        tmp_path, quantization_config={"quant_method": "fp8", "activation_scheme": "static"}
    )
    for quantization in (None, "fp8"):
        ours = nosa_tune.load(
            tmp_path, device="cpu", quantization=quantization
        ).engine.weights.named()
        assert all(torch.equal(ours[name].float(), tensors[name].float() / 64) for name in names)


FLOAT8 = {"type": "float", "num_bits": 8, "strategy": "channel"}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "gptq"}, "gptq"),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, "weight_block_size"),
        ({"config_groups": {"a": {"weights": FLOAT8 | {"type": "int"}}}}, "weights' type is 'int'"),
        (
            {"config_groups": {"a": {"weights": FLOAT8, "input_activations": {"type": "int"}}}},
            "inputs' type",
        ),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ({"kv_cache_scheme": FLOAT8}, "kv_cache_scheme"),
    ],
)
def test_other_quantised_checkpoints_are_refused_by_name(tmp_path, settings, cause):
    config = peers.SIZES | {
        "quantization_config": {"quant_method": "compressed-tensors"} | settings
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(CheckpointError, match=cause):
        nosa_tune.load(tmp_path, quantization="fp8")


def test_an_older_gpu_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(Gpu, "of", lambda device: Gpu("NVIDIA A100", 80))
    with pytest.raises(nosa_tune.InputError, match="A100 is too old for FP8"):
        nosa_tune.load("tiny", quantization="fp8")


def test_neither_formats_winners_stand_in_for_the_others():
    works = [nosa_tune.load("tiny", quantization=name).plan(512).workload for name in (None, "fp8")]
    schedule = METHODS["sparse"].schedule
    for tuned, asked in (works, works[::-1]):
        dispatcher = Dispatcher(GPU, [winner(schedule.name, tuned, GPU)])
        assert [dispatcher.choose(schedule, work).source for work in (tuned, asked)] == [
            "database",
            "default",
        ]


@pytest.mark.slow
@pytest.mark.hub
def test_what_it_costs_a_trained_model():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ids = torch.tensor([Tokenizer.from_pretrained(name).encode(topics["specialnames"]).ids[:3072]])
    plain, small = (
        nosa_tune.load(name, method="dense", **options)
        .prefill(ids[:, :-1], logits_to_keep=2048)
        .logits[0]
        .cpu()
        .log_softmax(1)
        for options in ({"device": "cpu"}, {"quantization": "fp8"})
    )
    perplexities = [F.nll_loss(one, ids[0, -2048:]).exp().item() for one in (plain, small)]
    divergence = F.kl_div(small, plain, reduction="batchmean", log_target=True).item()
    print(f"perplexity {perplexities[0]:.3f} -> {perplexities[1]:.3f}, KL {divergence:.4f}")
    assert perplexities[1] == pytest.approx(perplexities[0], rel=0.025)
    assert 0.001 < divergence < 0.03
