"""lm-evaluation-harness gives the same scores through our back end as through its own."""

import json

import pytest

lm_eval = pytest.importorskip("lm_eval")
pytestmark = [pytest.mark.hub, pytest.mark.usefixtures("references")]
FACTS = [("France", "Paris"), ("Japan", "Tokyo"), ("Australia", "Canberra")]
TASKS = {
    "multiple_choice": {"doc_to_choice": [city for _, city in FACTS], "metric_list": [{"metric": "acc"}]},
    "generate_until": {
        "generation_kwargs": {"until": [".", ","], "max_gen_toks": 6},
        "metric_list": [{"metric": "exact_match", "regexes_to_ignore": [" "]}],
    },
    "loglikelihood_rolling": {"metric_list": [{"metric": "word_perplexity"}]},
}


def test_the_scores_and_the_answers_are_those_of_hf(tmp_path):
    from lm_eval.tasks import TaskManager

    import nosa_tune.integrations.harness  # noqa: F401 (which registers it)

    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"land": land, "city": city}) for land, city in FACTS))
    data = {"dataset_path": "json", "test_split": "train"}
    data["dataset_kwargs"] = {"data_files": str(tmp_path / "a.jsonl"), "cache_dir": str(tmp_path / "cache")}
    texts = {"doc_to_text": "The capital of {{land}} is", "doc_to_target": "{{city}}"}
    for kind, settings in TASKS.items():
        (tmp_path / f"{kind}.yaml").write_text(
            json.dumps({"task": kind, "output_type": kind} | data | texts | settings)
        )
    manager = TaskManager(include_path=str(tmp_path), include_defaults=False)
    arguments = "pretrained=HuggingFaceTB/SmolLM2-135M-Instruct,dtype=float32"
    theirs, ours = (
        lm_eval.simple_evaluate(name, arguments, tasks=list(TASKS), task_manager=manager, device="cpu", batch_size=2)
        for name in ("hf", "nosa_tune")
    )
    for kind, settings in TASKS.items():
        metric = settings["metric_list"][0]["metric"] + ",none"
        assert ours["results"][kind][metric] == pytest.approx(theirs["results"][kind][metric], rel=1e-3)
    answers = [[sample["resps"] for sample in run["samples"]["generate_until"]] for run in (theirs, ours)]
    assert answers[0] == answers[1]
