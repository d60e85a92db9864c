"""`attn_implementation="nosa_tune"`."""

import copy
import pickle

import pytest
import torch
import transformers

import nosa_tune
from nosa_tune.api.paged import PagedKeys
from nosa_tune.search.core.checking import relative_error
from tests.support import peers
from tests.support.models import prompt

pytestmark = pytest.mark.usefixtures("references")
BUDGET = "4,2,1,1"
PROMPTS = [prompt(400), prompt(270, seed=1), prompt(31, seed=2)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    peers.seeded("qwen3", folder := tmp_path_factory.mktemp("hugging_face"))
    return folder


def loaded(folder, attention, budget=None):
    nosa_tune.register_transformers(budget=budget)
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation=attention
    ).requires_grad_(False)


def padded(side):
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, PROMPTS)), True, -1, side)
    return {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long()}


def generated(model, inputs, **options):
    settings = {
        "max_new_tokens": 5,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    output = model.generate(**inputs, **settings, pad_token_id=0, **options)
    return output.sequences[:, -5:].tolist(), torch.stack(output.logits, 1)


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_gives_sdpas_logits_within_the_budget_and_our_own_beyond_it(folder, side):
    inputs = padded(side)
    real = inputs["attention_mask"].bool()
    inputs["position_ids"] = (real.cumsum(1) - 1).clamp(min=0)
    dense = loaded(folder, "sdpa")(**inputs).logits[real]
    assert relative_error(loaded(folder, "nosa_tune")(**inputs).logits[real], dense) < 1e-4
    ours = nosa_tune.load(folder, budget=BUDGET, device="cpu")
    sparse = ours.prefill(inputs["input_ids"], attention_mask=real, logits_to_keep=0).logits[real]
    assert (
        relative_error(loaded(folder, "nosa_tune", BUDGET)(**inputs).logits[real], sparse)
        < 1e-4
        < relative_error(sparse, dense)
    )


@pytest.mark.parametrize(
    "options", [{}, {"cache_implementation": "static"}, {"num_beams": 3}], ids=str
)
def test_generation_gives_sdpas_within_the_budget(folder, options):
    want, got = (
        generated(loaded(folder, name), padded("left"), **options) for name in ("sdpa", "nosa_tune")
    )
    assert got[0] == want[0]
    assert relative_error(got[1], want[1]) < 1e-4


@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_steps_beyond_the_budget_give_our_own_tokens_and_page_only_what_is_new(
    folder, monkeypatch, kind
):
    model, paged, append = loaded(folder, "nosa_tune", BUDGET), [], PagedKeys.append
    monkeypatch.setattr(
        PagedKeys, "append", lambda self, k, *rest: paged.append(len(k)) or append(self, k, *rest)
    )
    want = nosa_tune.load(folder, budget=BUDGET, device="cpu").generate(PROMPTS, max_new_tokens=5)
    for _ in range(2):  # the second generation must not see the first one's keys
        paged.clear()
        assert generated(model, padded("left"), cache_implementation=kind)[0] == want
        assert paged[-9:] == [3] * 9


def test_steps_after_right_padding_skip_it(folder):
    def steps(model):
        inputs, cache = padded("right"), transformers.DynamicCache()
        model(**inputs, past_key_values=cache)
        for count in (1, 2, 3):
            mask = torch.nn.functional.pad(inputs["attention_mask"], (0, count), value=1)
            logits = model(
                torch.full((3, 1), count), attention_mask=mask, past_key_values=cache
            ).logits
        return logits

    assert relative_error(steps(loaded(folder, "nosa_tune")), steps(loaded(folder, "sdpa"))) < 1e-4


def small(kind, attention="nosa_tune", **settings):
    nosa_tune.register_transformers()
    torch.manual_seed(0)
    sizes = peers.SIZES | {"hidden_size": 384, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, **sizes | settings)
    return (
        transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
        .eval()
        .requires_grad_(False)
    )


@pytest.mark.parametrize("kind", ["phi3", "olmo2", "granite", "gpt_neox"])
def test_families_that_our_runtime_does_not_load(kind):
    want, got = (generated(small(kind, name), padded("left")) for name in ("sdpa", "nosa_tune"))
    assert relative_error(got[1], want[1]) < 1e-4


@pytest.mark.parametrize(
    ("kind", "settings", "inputs", "cause"),
    [
        ("mistral", {"sliding_window": 4}, {}, "sliding window"),
        ("gemma2", {"layer_types": ["full_attention"] * 3}, {}, "soft cap"),
        ("gpt_oss", {"layer_types": ["full_attention"] * 3, "num_local_experts": 4}, {}, "sinks"),
        ("llama", {}, {"attention_mask": torch.zeros(1, 1, 6, 6)}, "custom mask"),
        (
            "llama",
            {},
            {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2]]), "use_cache": False},
            "packed sequences",
        ),
        ("llama", {"head_dim": 96}, {}, "heads of 96"),
    ],
)
def test_what_is_not_computed_is_refused(kind, settings, inputs, cause):
    with pytest.raises(nosa_tune.InputError, match=cause):
        small(kind, **settings)(torch.ones(1, 6, dtype=torch.int64), **inputs)


def test_a_window_that_has_not_slid_is_no_reason_to_refuse():
    want, got = (
        generated(small("mistral", name, sliding_window=2048), padded("left"))
        for name in ("eager", "nosa_tune")
    )
    assert relative_error(got[1], want[1]) < 1e-4
    packed = {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2]]), "use_cache": False}
    with pytest.raises(nosa_tune.InputError, match="packed sequences"):
        small("mistral", sliding_window=2048)(torch.ones(1, 6, dtype=torch.int64), **packed)


def test_a_module_that_attends_twice_gets_each_calls_own_values():
    want, got = (
        generated(small("diffllama", name), padded("left")) for name in ("eager", "nosa_tune")
    )
    assert relative_error(got[1], want[1]) < 1e-4


def test_a_family_that_attends_by_itself_is_refused_by_name():
    config = transformers.BloomConfig(vocab_size=200, hidden_size=128, n_head=2, n_layer=1)
    nosa_tune.register_transformers()
    with pytest.raises(nosa_tune.InputError, match="bloom"):
        transformers.AutoModelForCausalLM.from_config(config, attn_implementation="nosa_tune")
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model.config._attn_implementation = "nosa_tune"
    with pytest.raises(nosa_tune.InputError, match="bloom"):
        model(torch.ones(1, 6, dtype=torch.int64))


EDITS = {
    "values replaced": lambda layer: setattr(layer, "values", -layer.values),
    "values negated": lambda layer: layer.values.neg_(),
    "one key, through data": lambda layer: layer.keys.data[0, 1, 3].mul_(9),
    "tokens swapped": lambda layer: layer.values[:, :, :20].copy_(layer.values[:, :, :20].flip(2)),
    "channels swapped": lambda layer: layer.values.copy_(layer.values.roll(2, 3)),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("kind", [transformers.DynamicCache, transformers.StaticCache])
def test_an_edited_cache_gives_sdpas_logits(folder, kind, edit):
    def logits(attention, change):
        model, ids = loaded(folder, attention), torch.tensor([PROMPTS[2]])
        cache = kind(
            config=model.config,
            **({} if kind is transformers.DynamicCache else {"max_cache_len": 40}),
        )
        with torch.inference_mode():
            for rows in slice(28), slice(28, 29), slice(29, 30):
                model(ids[:, rows], past_key_values=cache)
            change(cache.layers[1])
            return model(ids[:, 30:], past_key_values=cache).logits

    want = logits("sdpa", EDITS[edit])
    assert (
        relative_error(logits("nosa_tune", EDITS[edit]), want)
        < 1e-4
        < relative_error(logits("sdpa", id), want)
    )


def test_autocast_gives_sdpas_logits_in_prefill_and_decode(folder):
    with torch.autocast("cpu", torch.bfloat16):
        want, got = (
            generated(loaded(folder, name), padded("left"))[1] for name in ("sdpa", "nosa_tune")
        )
    assert relative_error(got[:, :2], want[:, :2]) < 0.05


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_a_model_that_has_run_can_be_copied_and_pickled(folder, duplicate):
    model = loaded(folder, "nosa_tune", BUDGET)
    want = generated(model, padded("left"))
    assert torch.equal(generated(duplicate(model), padded("left"))[1], want[1])


def test_shifted_labels_give_sdpas_loss(folder):
    ids = torch.tensor([PROMPTS[2]])
    inputs = {"input_ids": ids, "labels": ids, "shift_labels": ids.roll(-1)}
    got, want = (loaded(folder, name)(**inputs).loss.item() for name in ("nosa_tune", "sdpa"))
    assert got == pytest.approx(want, rel=1e-4)


@pytest.mark.parametrize("method", ["dense", "examples.quest:Quest"])
def test_it_takes_the_engines_methods_and_a_users_rule(folder, method):
    model = loaded(folder, "nosa_tune")
    nosa_tune.register_transformers(method=method, budget=BUDGET)
    tokens, logits = generated(model, {"input_ids": torch.tensor(PROMPTS[:1])})
    ours = nosa_tune.load(folder, method=method, budget=BUDGET, device="cpu")
    assert (
        relative_error(logits, ours.prefill([PROMPTS[0] + tokens[0][:-1]], logits_to_keep=5).logits)
        < 1e-4
    )
    with pytest.raises(nosa_tune.InputError, match="sparda needs the layer before"):
        nosa_tune.register_transformers(method="sparda")
