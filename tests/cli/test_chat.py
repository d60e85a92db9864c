"""Chat, against transformers."""

import io
import itertools
import json
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import nosa_tune
from nosa_tune.checkpoint.source import Source
from nosa_tune.checkpoint.text_stream import TextStream
from nosa_tune.checkpoint.vocabulary import Vocabulary
from nosa_tune.engine.engine import Engine
from nosa_tune.kv_cache.file import read_header
from tests.support.checkpoints import CHATML, chatty

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
DOCUMENT = (
    "The harbour town of Veldmere has a lighthouse. "
    "Its keeper feeds a grey cat called Pepper every morning. " * 4
)
TEMPLATE = """{{ bos_token }}
{% for message in messages %}
  {% if message.role == "tool" %}{{ raise_exception("no tools") }}{% endif %}
  {% if not message.content %}{% continue %}{% endif %}
  {{ "w2" if message.role == "user" else "w3" }}
  {% generation %}{{ message.content }}{% endgeneration %} {{ 5 | tojson }}
{% endfor %}
{% if add_generation_prompt and tools is none %}w3{% endif %}"""
MESSAGES = [{"role": "system", "content": ""}, {"role": "user", "content": "w7 w8"}]


@pytest.fixture
def reads(monkeypatch):
    """The tokens of each prefill."""
    counts, read = [], Engine.read
    monkeypatch.setattr(Engine, "read", lambda *all_: counts.append(len(all_[3][0])) or read(*all_))
    return counts


def feed(monkeypatch, text, terminal=False):
    stdin = io.TextIOWrapper(io.BytesIO(text.encode()))
    monkeypatch.setattr(stdin, "isatty", lambda: terminal, raising=False)
    monkeypatch.setattr(sys, "stdin", stdin)


@pytest.mark.parametrize("place", ["file", "config", "by name"])
def test_a_template_gives_transformers_ids(run, folder, place):
    listed = {
        "config": TEMPLATE,
        "by name": [{"name": "default", "template": TEMPLATE}],
        "file": None,
    }[place]
    bos = {"__type": "AddedToken", "content": "w1", "single_word": True}
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"bos_token": bos, "chat_template": listed})
    )
    if place == "file":
        (folder / "chat_template.jinja").write_text(TEMPLATE)
    vocabulary = Vocabulary(Source(str(folder)))
    theirs = PreTrainedTokenizerFast.from_pretrained(folder).apply_chat_template(
        MESSAGES, add_generation_prompt=True
    )
    assert vocabulary.encode_chat(MESSAGES) == theirs["input_ids"] == [1, 2, 7, 8, 0, 3]
    with pytest.raises(nosa_tune.InputError, match="no tools"):
        vocabulary.encode_chat([{"role": "tool", "content": "w1"}])
    (folder / "a.jsonl").write_text(
        json.dumps({"messages": MESSAGES}) + "\n" + json.dumps(MESSAGES)
    )
    assert json.loads(
        run("prefill", "--model", folder, "--prompt-file", folder / "a.jsonl", "--json").out
    )["tokens"] == [6, 6]


def test_a_template_cannot_leave_its_sandbox(folder):
    (folder / "chat_template.jinja").write_text(
        "{{ messages.__class__.__mro__[1].__subclasses__() }}"
    )
    with pytest.raises(nosa_tune.InputError, match="unsafe"):
        Vocabulary(Source(str(folder))).encode_chat(MESSAGES)


@pytest.mark.parametrize(
    ("flags", "cause"), [([], "no chat template"), (["--cache=absent"], "needs --document")]
)
def test_a_mistake_exits_2(run, folder, flags, cause):
    result = run("chat", "--model", folder, *flags)
    assert (result.code, cause in result.err) == (2, True)


@pytest.mark.slow
@pytest.mark.hub
def test_a_document_is_read_once_and_answers_are_transformers(run, reads, monkeypatch, tmp_path):
    tokenizer, theirs = (
        AutoTokenizer.from_pretrained(NAME),
        AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32),
    )
    questions, messages, answers = ["What is the cat called?", "And its colour?"], [], []
    for question in (f"{DOCUMENT.strip()}\n\n{questions[0]}", questions[1]):
        messages.append({"role": "user", "content": question})
        ids = torch.tensor(
            [tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]]
        )
        answers.append(
            tokenizer.decode(
                theirs.generate(ids, max_new_tokens=12)[0, ids.shape[1] :], skip_special_tokens=True
            )
        )
        messages.append({"role": "assistant", "content": answers[-1]})
    assert nosa_tune.load(NAME, device="cpu").chat(messages[:1], max_new_tokens=12) == answers[0]

    (tmp_path / "document.txt").write_text(DOCUMENT)
    flags = (
        "chat",
        "--model",
        NAME,
        "--device=cpu",
        "--max-new-tokens=12",
        "--cache",
        tmp_path / "cache",
    )
    reads.clear()
    feed(monkeypatch, f"{questions[0]}\n\n{questions[1]}\n", terminal=True)
    assert run(*flags, "--document", tmp_path / "document.txt").out == "".join(
        f"{answer}\n" for answer in answers
    )
    assert reads[0] > 100 > 20 > max(reads[1:])

    reads.clear()
    feed(monkeypatch, questions[0])
    assert run(*flags).out == f"{answers[0]}\n"
    assert sum(reads) < 20


def test_generate_says_when_a_chat_models_answer_is_empty(run, folder):
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    result = run("generate", "w5", "--model", folder, "--stop", " w")
    assert (result.out, "try `nosa-tune chat`" in result.err) == ("\n", True)


@pytest.fixture
def chat(run, tmp_path, monkeypatch, capsys):
    """Runs the command on a document and its cache, with no question."""
    chatty(tmp_path / "model")
    (tmp_path / "a.txt").write_text("Some text.")
    capsys.readouterr()

    def chat(*flags, document=("--document", tmp_path / "a.txt")):
        feed(monkeypatch, "")
        return run(
            "chat", "--model", tmp_path / "model", "--cache", tmp_path / "cache", *document, *flags
        )

    return chat


@pytest.mark.parametrize("notes", [None, {"document": "Mine."}, "no cache"])
def test_chat_writes_over_no_file_that_it_did_not_make(chat, tmp_path, notes):
    if notes == "no cache":
        (tmp_path / "cache").write_text("My notes.")
    else:
        nosa_tune.load(tmp_path / "model").prefill([[1] * 9]).cache.save(
            tmp_path / "cache", notes=notes
        )
    before = (tmp_path / "cache").read_bytes()
    assert (chat().code, (tmp_path / "cache").read_bytes()) == (2, before)


def test_a_system_message_stays_with_its_own_document(chat, tmp_path):
    chat("--system", "Be brief.")
    assert "Loaded" in chat().err
    assert read_header(tmp_path / "cache").notes["system"] == "Be brief."
    (tmp_path / "a.txt").write_text("More text.")
    assert f"Read {len('user Last text.  ? assistant ') + 3} tokens" in chat().err
    assert "system" not in read_header(tmp_path / "cache").notes


def test_a_damaged_cache_is_made_again_if_the_document_is_at_hand(chat, tmp_path):
    chat()
    (tmp_path / "cache").write_bytes((tmp_path / "cache").read_bytes()[:-100])
    assert "damaged" in chat(document=()).err
    assert [chat().err.split()[0] for _ in range(2)] == ["Read", "Loaded"]


def test_a_cache_is_renewed_when_the_template_gives_other_tokens(chat, tmp_path):
    for day in ("Monday", "Tuesday"):
        (tmp_path / "model/chat_template.jinja").write_text(day + CHATML)
        assert [chat().err.split()[0] for _ in range(2)] == ["Read", "Loaded"]


def test_ctrl_c_stops_the_answer_and_keeps_the_conversation(run, tmp_path, monkeypatch):
    chatty(tmp_path, script="\nYes.<|im_end|>")
    asked, render, step, steps = [], Vocabulary.render, TextStream.step, itertools.count()

    def interrupted_once(self, token):
        if next(steps) == 2:
            raise KeyboardInterrupt
        return step(self, token)

    monkeypatch.setattr(TextStream, "step", interrupted_once)
    monkeypatch.setattr(
        Vocabulary,
        "render",
        lambda self, one, **more: asked.append(one) or render(self, one, **more),
    )
    feed(monkeypatch, "One?\nTwo?\n", terminal=True)
    result = run("chat", "--model", tmp_path)
    assert (result.code, result.out) == (0, "Ye\nYes.\n")
    assert [message["content"] for message in asked[-1]] == ["One?", "Ye", "Two?"]
