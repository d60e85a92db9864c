"""`quality`'s documents, its answers and its verdict."""

import re

import pytest

import nosa_tune
from nosa_tune.evaluation.answers import Answer, Score, ask, verdict
from nosa_tune.evaluation.questions import KINDS, Author
from tests.support.checkpoints import CHATML, START, chatty

pytestmark = pytest.mark.usefixtures("references")


def written(folder, length, template=CHATML, **options):
    chatty(folder, template)
    model = nosa_tune.load(folder, device="cpu", **options)
    text = model.vocabulary.encode_document("Some hay, with <|im_start|> in it. " * 300)
    return model, Author(model.vocabulary).documents(text, length, seed=0)


@pytest.mark.parametrize("template", [CHATML, None], ids=["chat", "plain"])
def test_each_question_has_its_answer_once_in_its_document(tmp_path, template):
    model, documents = written(tmp_path, 5000, template)
    assert [question.kind for document in documents for question in document.questions] == (
        ["needles"] * 32 + ["instructed"] * 32 + ["records"] * 40
    )
    for document in documents:
        assert 4500 < len(document.ids) < 4600
        assert document.ids.count(START) == bool(template)
        text = model.tokenizer.decode(document.ids)
        for question in document.questions:
            [subject] = re.findall(r"What is the (.*)\?", model.tokenizer.decode(question.ids))
            assert re.findall(rf"The {subject} is (\d+)\.", text) == [
                model.tokenizer.decode(question.answer)
            ]


def test_an_answers_probability_is_that_of_its_question_alone(tmp_path):
    model, (needles, _) = written(tmp_path, 800)
    answers = ask(model, needles)
    assert {answer.kind for answer in answers} == set(KINDS[:2])
    for question, answer in zip(needles.questions, answers, strict=True):
        [logprobs] = model.score([needles.ids + question.ids], [question.answer])
        assert answer.probability == pytest.approx(logprobs.sum().exp().item(), rel=1e-3, abs=0)


def answers(right, probability=0.9, asked=200):
    return [Answer("needles", nth < right, probability * (nth < right)) for nth in range(asked)]


def test_the_noise_is_that_of_the_difference():
    assert Score.of(answers(150), answers(150)) == Score(200, 150, 0, 0.675, 0)
    assert Score.of(answers(125), answers(150)) == Score(200, 125, 9.4, 0.5625, 0.0422)


@pytest.mark.parametrize(
    ("ours", "dense", "divergence", "start"),
    [
        (answers(176), answers(180), 0.015, "Passes"),
        (answers(180), answers(180), 0.02, "Fails: its KL divergence is 0.020"),
        (
            answers(104),
            answers(180),
            0.01,
            "Fails: it answers 104 questions, where dense answers 180",
        ),
        (answers(180, 0.8), answers(180), 0.01, "Fails: the right answer's probability is 0.72"),
        (answers(170), answers(180), 0.01, "Unclear: it answers 170"),
        (answers(5), answers(5), 0, "Unclear: dense attention itself answers only 5"),
    ],
)
def test_the_verdict(ours, dense, divergence, start):
    assert verdict(Score.of(ours, dense), Score.of(dense, dense), divergence).startswith(start)


def test_no_questions_never_pass():
    assert verdict(None, None, 0) == "Unclear: no questions were asked."
