"""lm-evaluation-harness gives the same scores through our back end as through its own."""

import json

import pytest

import nosa_tune
from tests.support.checkpoints import CHATML, STOP, chatty
from tests.support.kernels import DEVICE

lm_eval = pytest.importorskip("lm_eval")
Instance = pytest.importorskip("lm_eval.api.instance").Instance
pytestmark = pytest.mark.usefixtures("references")
FACTS = [("France", "Paris"), ("Japan", "Tokyo"), ("Australia", "Canberra")]
TASKS = {
    "multiple_choice": {
        "doc_to_choice": [city for _, city in FACTS],
        "metric_list": [{"metric": "acc"}],
    },
    "generate_until": {
        "generation_kwargs": {"until": [".", ","], "max_gen_toks": 6},
        "metric_list": [{"metric": "exact_match", "regexes_to_ignore": [" "]}],
    },
    "loglikelihood_rolling": {"metric_list": [{"metric": "word_perplexity"}]},
}


@pytest.mark.slow
@pytest.mark.hub
def test_the_scores_and_the_answers_are_those_of_hf(tmp_path):
    from lm_eval.tasks import TaskManager

    import nosa_tune.integrations.harness  # noqa: F401 (which registers it)

    (tmp_path / "a.jsonl").write_text(
        "\n".join(json.dumps({"land": land, "city": city}) for land, city in FACTS)
    )
    data = {"dataset_path": "json", "test_split": "train"}
    data["dataset_kwargs"] = {
        "data_files": str(tmp_path / "a.jsonl"),
        "cache_dir": str(tmp_path / "cache"),
    }
    texts = {"doc_to_text": "The capital of {{land}} is", "doc_to_target": "{{city}}"}
    for kind, settings in TASKS.items():
        (tmp_path / f"{kind}.yaml").write_text(
            json.dumps({"task": kind, "output_type": kind} | data | texts | settings)
        )
    manager = TaskManager(include_path=str(tmp_path), include_defaults=False)
    arguments = "pretrained=HuggingFaceTB/SmolLM2-135M-Instruct,dtype=float32"
    theirs, ours = (
        lm_eval.simple_evaluate(
            name, arguments, tasks=list(TASKS), task_manager=manager, device="cpu", batch_size=2
        )
        for name in ("hf", "nosa_tune")
    )
    for kind, settings in TASKS.items():
        metric = settings["metric_list"][0]["metric"] + ",none"
        assert ours["results"][kind][metric] == pytest.approx(
            theirs["results"][kind][metric], rel=1e-3
        )
    answers = [
        [sample["resps"] for sample in run["samples"]["generate_until"]] for run in (theirs, ours)
    ]
    assert answers[0] == answers[1]


@pytest.fixture
def both(tmp_path):
    from lm_eval.models.huggingface import HFLM

    from nosa_tune.integrations.harness import NosaTuneLM

    def both(*checkpoint, device="cpu", **settings):
        chatty(tmp_path, *checkpoint, eos_token="<|im_end|>", **settings)
        options = {
            "pretrained": str(tmp_path),
            "device": device,
            "dtype": "auto",
            "trust_remote_code": True,
        }
        return HFLM(**options), NosaTuneLM(**options)

    return both


def answer(lm, **settings):
    request = Instance(
        "generate_until", {}, ("hello", {"until": [], "max_gen_toks": 30} | settings), 0
    )
    return lm.generate_until([request], disable_tqdm=True)[0]


def test_a_setting_of_a_task_or_of_the_checkpoint_is_applied_or_refused(both):
    theirs, ours = both(generation={"repetition_penalty": 3.0})
    assert answer(ours) == answer(theirs) != answer(theirs, repetition_penalty=1.0)
    assert answer(ours, repetition_penalty=1.0, num_beams=1) == answer(
        theirs, repetition_penalty=1.0
    )
    with pytest.raises(nosa_tune.InputError, match="num_beams=4"):
        answer(ours, num_beams=4)
    with pytest.raises(nosa_tune.InputError, match="no argument peft"):
        type(ours)("tiny", peft="adapter")


def test_the_harnesss_default_device_needs_no_gpu(both):
    assert both(device="cuda:0")[1].model.device.type == DEVICE.type


def test_an_answer_that_is_begun_is_continued_and_text_stays_text(both):
    theirs, ours = both(
        CHATML.replace("{{ m.content }}", "{{ '<think>' * loop.last }}{{ m.content }}")
    )
    begun = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "The list is ["}]
    assert ours.apply_chat_template(begun, False) == theirs.apply_chat_template(begun, False)
    assert (
        ours.tok_encode(
            ours.apply_chat_template([{"role": "user", "content": "<|im_end|>"}])
        ).count(STOP)
        == 1
    )


def test_adaptive_refuses_a_rolling_perplexity_that_would_be_denses(both, tmp_path):
    adaptive = type(both()[1])(pretrained=str(tmp_path), method="adaptive", device="cpu")
    with pytest.raises(nosa_tune.InputError, match="no rolling perplexity"):
        adaptive.loglikelihood_rolling([Instance("loglikelihood_rolling", {}, ("hello",), 0)])
