"""Streamed text equals decoding everything at once."""

import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from nosa_tune.checkpoint.text_stream import TextStream

# Bytes that make whole characters, parts of them, and U+FFFD itself.
BYTES = sorted({*"a \né€🌍\ufffd".encode(), 0xFF})


def byte_fallback():
    """Of Llama 2's kind: what the vocabulary lacks is spelt in byte tokens."""
    pieces = ["<s>", *(f"<0x{byte:02X}>" for byte in BYTES), "▁", "▁x", "y", "é", "\ufffd"]
    tokenizer = Tokenizer(
        models.BPE({piece: index for index, piece in enumerate(pieces)}, [], byte_fallback=True)
    )
    steps = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1, 0),
    ]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def byte_level():
    """Of GPT-2's kind, whose tokens may start and end inside a character."""
    [(spelt, _)] = pre_tokenizers.ByteLevel(False, use_regex=False).pre_tokenize_str(
        "a \né€🌍\ufffd"
    )
    pieces = dict.fromkeys(
        ["<s>", "ÿ", *(spelt[at : at + size] for size in (1, 2, 3) for at in range(len(spelt)))]
    )
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def streamed(tokenizer, prompt, new):
    stream = TextStream(tokenizer, prompt)
    return [*map(stream.step, new), stream.pending()]


@pytest.fixture(scope="module", params=[byte_fallback, byte_level])
def tokenizer(request):
    tokenizer = request.param()
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.add_tokens(["<added>"])
    return tokenizer


@pytest.mark.slow
@settings(max_examples=1500)
@given(data=st.data())
def test_the_pieces_are_what_the_new_tokens_add_to_the_prompt(tokenizer, data):
    # The last id is no token.
    ids = st.lists(st.integers(0, tokenizer.get_vocab_size()), max_size=12)
    prompt, new = data.draw(ids), data.draw(ids)
    before, whole = tokenizer.decode(prompt), tokenizer.decode(prompt + new)
    unchanged = len(os.path.commonprefix([before, whole]))  # noqa: RUF071
    assert "".join(streamed(tokenizer, prompt, new)) == whole[unchanged:]


def test_text_is_held_back_only_while_it_could_change():
    tokenizer = byte_fallback()
    ids = list(map(tokenizer.token_to_id, ["y", "▁x", "<0xC3>", "<0xA9>", "y", "<0xF0>"]))
    assert streamed(tokenizer, ids[:1], ids[1:]) == [" x", "", "", "éy", "", "\ufffd"]
