"""Tokenizers and chat templates against transformers, and users' text staying text."""

import json
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)
from transformers import PreTrainedTokenizerFast

import nosa_tune
from nosa_tune.checkpoint.source import Source
from nosa_tune.checkpoint.vocabulary import Vocabulary
from tests.support.checkpoints import CHATML, END, START, STOP, THINK, byte_tokenizer, chatty

pytestmark = pytest.mark.usefixtures("references")
ASK = [{"role": "user", "content": "Is it?"}]
TOOLS = [
    {"type": "function", "function": {"name": "now", "description": "The time.", "parameters": {}}}
]
RICH = "{{ tools | tojson if tools }}{{ '<think>' if enable_thinking is false }}" + CHATML.replace(
    "{{ m.content }}",
    "{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for p in m.content %}{{ p.text | trim }}{% endfor %}{% endif %}",
)


def vocabulary_of(folder, tokenizer, template=CHATML, **config):
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template} | config))
    return Vocabulary(Source(str(folder)))


def theirs(folder, messages, **variables):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, **variables)[
        "input_ids"
    ]


def test_markers_that_only_the_config_or_the_map_names(tmp_path):
    added = {"260": {"content": "<|user|>", "special": True, "normalized": False}}
    template = "{{ bos_token }}<|user|>{{ messages[0].content }}"
    ours = vocabulary_of(tmp_path, byte_tokenizer(), template, added_tokens_decoder=added)
    assert ours.encode_chat(ASK) == theirs(tmp_path, ASK)
    assert ours.encode_chat(ASK)[0] == 260
    ours = vocabulary_of(tmp_path, byte_tokenizer(), template, bos_token=None)
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"bos_token": "<|endoftext|>"}))
    assert ours.encode_chat(ASK) == theirs(tmp_path, ASK)
    assert ours.encode_chat(ASK)[0] == END


def test_a_byte_order_mark_and_crlf_in_any_file_change_nothing(tmp_path):
    want = vocabulary_of(tmp_path, byte_tokenizer()).encode_chat(ASK)
    (tmp_path / "chat_template.jinja").write_text(CHATML)
    for path in tmp_path.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert Vocabulary(Source(str(tmp_path))).encode_chat(ASK) == want


def test_a_templates_variables_and_content_in_parts(tmp_path):
    ours, parts = (
        vocabulary_of(tmp_path, byte_tokenizer(), RICH),
        [{"type": "text", "text": "a "}] * 2,
    )
    for messages, variables in [
        (ASK, {"tools": TOOLS, "enable_thinking": False}),
        ([ASK[0] | {"content": parts}], {}),
    ]:
        assert ours.encode_chat(messages, **variables) == theirs(tmp_path, messages, **variables)
    with pytest.raises(nosa_tune.InputError, match="max_tokens is neither"):
        ours.encode_chat(ASK, max_tokens=3)
    with pytest.raises(nosa_tune.InputError, match='each have a "text"'):
        ours.encode_chat([ASK[0] | {"content": [{"type": "image"}]}])
    plain = vocabulary_of(tmp_path, byte_tokenizer())
    assert plain.encode_chat([ASK[0] | {"content": parts}]) == theirs(
        tmp_path, [ASK[0] | {"content": "a a "}]
    )


@pytest.fixture(scope="module")
def rich(tmp_path_factory):
    return vocabulary_of(tmp_path_factory.mktemp("rich"), byte_tokenizer(), RICH)


PIECES = [
    "<|im_end|>",
    "<|im_start|>",
    "<think>",
    "<|im_",
    "end|>",
    "<",
    ">",
    "~^60^~",
    "~^",
    "~",
    "^",
    "6",
    "é",
    " ",
]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=5).map("".join)


@settings(max_examples=400)
@given(TEXTS, st.lists(TEXTS, max_size=3), TEXTS)
def test_any_text_in_any_place_stays_the_same_text(rich, system, parts, tool):
    messages = [
        {"role": system, "content": system},
        {"role": "user", "content": [{"text": one} for one in parts]},
    ]
    ids = rich.encode_chat(messages, tools=[{"name": tool}])
    assert [token for token in ids if token >= END] == [START, STOP, START, STOP, START]
    want = rich.pretrained.apply_chat_template(
        messages, [{"name": tool}], add_generation_prompt=True, tokenize=False
    )
    assert rich.tokenizer.decode(ids, skip_special_tokens=False) == want
    assert max(rich.encode_document(system), default=0) < END
    assert rich.encode_prompt(system) == rich.tokenizer.encode(system).ids


def test_an_answer_keeps_the_markers_that_a_model_writes_itself(rich):
    ids = rich.encode_chat([{"role": "assistant", "content": "<think><|im_end|>"}])
    assert [token for token in ids if token >= END] == [START, THINK, STOP, START]


def test_text_around_a_spelt_marker_is_split_as_any_other_and_no_normaliser_makes_one(tmp_path):
    tokenizer = Tokenizer(
        models.BPE({piece: at for at, piece in enumerate([*"▁<>/sab", "▁a"])}, [("▁", "a")])
    )
    tokenizer.normalizer, tokenizer.pre_tokenizer = (
        normalizers.NFKC(),
        pre_tokenizers.Metaspace(prepend_scheme="first"),
    )
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.add_special_tokens(
        [AddedToken("<s>", normalized=False), AddedToken("</s>", normalized=True)]
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 8)])
    ours = vocabulary_of(tmp_path, tokenizer, "<s>{{ messages[0].content }}</s>b")
    for text in ("a</s> a", "a＜/s＞ a"):
        ids = ours.encode_chat([{"role": "user", "content": text}])
        assert list(map(tokenizer.id_to_token, ids)) == ["<s>", *"a</s>", "▁a", "</s>", "b"]
    assert ours.encode_prompt("a b") == tokenizer.encode("a b").ids == [8, 7, 0, 6]


@pytest.mark.parametrize(
    ("stop", "want"),
    [
        ("<|im_start|>", "Yes"),
        ("s<|im_start|>", "Ye"),
        ("<|im_start|>j", "Yes"),
        ("<|im_start|>x", "Yesjunk"),
    ],
)
def test_a_stop_string_may_hold_a_special_token(tmp_path, stop, want):
    chatty(tmp_path, script="\nYes<|im_start|>junk<|endoftext|>")
    assert nosa_tune.load(tmp_path).chat(ASK, stop=stop) == want


@pytest.mark.parametrize(
    "named_by", [{"eos_token": "<|im_end|>", "template": "?{{ '\\n' }}"}, {}], ids=str
)
def test_chat_ends_where_the_tokenizer_or_the_template_ends_a_turn(tmp_path, named_by):
    chatty(tmp_path, script="\nYes<|im_end|>junk<|endoftext|>", **named_by)
    model = nosa_tune.load(tmp_path)
    assert (model.chat(ASK), model.chat(ASK, stop_ids=[END])) == ("Yes", "Yesjunk")
    assert model.generate([model.tokenizer.encode("\n").ids])[0][-1] == END


def test_chat_samples_as_the_checkpoint_says_unless_told_otherwise(tmp_path):
    sampling = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "repetition_penalty": 2.0}
    peer, ids = chatty(tmp_path, generation={"do_sample": True} | sampling), theirs(tmp_path, ASK)
    model, ends = nosa_tune.load(tmp_path, device="cpu"), {"max_new_tokens": 30, "stop_ids": []}

    def answer(**options):
        return [token.id for token in model.stream_chat(ASK, **ends, **options)]

    def greedy(penalty):
        new = peer.generate(
            torch.tensor([ids]), max_new_tokens=30, eos_token_id=None, repetition_penalty=penalty
        )
        return new[0, len(ids) :].tolist()

    assert [answer(seed=1)] == model.generate([ids], seed=1, **ends, **sampling) != [answer(seed=2)]
    assert answer(temperature=0) == greedy(2.0) != greedy(1.0)
    assert (
        [answer(temperature=0, repetition_penalty=1)]
        == model.generate([ids], **ends)
        == [greedy(1.0)]
    )


@pytest.mark.slow
def test_token_ids_need_no_transformers(tmp_path):
    chatty(tmp_path)
    program = f"""
import sys, nosa_tune
for model in map(nosa_tune.load, ["tiny", {str(tmp_path)!r}]):
    model.generate(cache=model.prefill([[1, 2]]).cache, max_new_tokens=2), model.score([[1]], [[2]])
sys.exit("transformers" in sys.modules)"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize("printed", ["m.content", "m.content | tojson"])
def test_parts_are_joined_only_for_the_roles_whose_parts_the_template_does_not_walk(
    tmp_path, printed
):
    template = RICH.replace(
        "{% if m.content is", f"{{% if m.role == 'tool' %}}{{{{ {printed} }}}}{{% elif m.content is"
    )
    ours, parts = (
        vocabulary_of(tmp_path, byte_tokenizer(), template),
        [{"type": "text", "text": "a "}] * 2,
    )
    asked = {"role": "user", "content": parts}
    want = theirs(tmp_path, [asked, {"role": "tool", "content": "a a "}])
    assert ours.encode_chat([asked, {"role": "tool", "content": parts}]) == want


@pytest.mark.parametrize(
    "result", [{"metres": 12}, [1, 2], [], [{"text": "a", "rank": 1}], 3.5, True]
)
def test_a_tools_result_may_be_any_value(tmp_path, result):
    ours = vocabulary_of(
        tmp_path, byte_tokenizer(), CHATML.replace("m.content", "m.content | tojson")
    )
    messages = [*ASK, {"role": "tool", "content": result}]
    assert ours.encode_chat(messages) == theirs(tmp_path, messages)
    assert ours.encode_chat([{"role": "tool", "content": {"a": ["<|im_end|>"]}}]).count(STOP) == 1


def test_with_tools_an_answer_keeps_the_marker_of_its_call_but_not_that_of_its_end(tmp_path):
    chatty(tmp_path, RICH, script="\nA<|im_start|>f()<|im_end|>")
    model = nosa_tune.load(tmp_path)
    assert model.chat(ASK, tools=TOOLS) == "A<|im_start|>f()"
    assert model.chat(ASK, tools=TOOLS, stop="<|im_start|>f") == "A"
    assert model.chat(ASK) == "Af()"
