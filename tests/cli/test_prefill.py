import json

import pytest

from nosa_tune.utils.arguments import parse_length
from tests.support.models import tiny


def test_lengths_as_people_type_them():
    assert {parse_length(text) for text in ("32K", "32k", "32768", " 32 K ", 32768)} == {32768}
    assert parse_length("1M") == parse_length("1024k") == 2 * parse_length("0.5m")


def test_random_tokens(run):
    result = run(
        "prefill",
        "--model",
        "tiny",
        "--seqlen",
        "1k",
        "--batch",
        2,
        "--method",
        "SparDA",
        "--offload",
    )
    assert result.code == 0
    for expected in (
        "sparda with offload",
        "random weights",
        "prompt 1, 1,024 tokens",
        "tok/s",
        "plan: default",
    ):
        assert expected in result.out


@pytest.mark.parametrize(
    ("name", "content", "prompts"),
    [
        ("a.txt", b"w5 w6\nw7", [[5, 6, 7]]),
        ("a.json", b'{\n  "text": "w5 w6"\n}\n', [[5, 6]]),
        ("a.json", b'[\n "w5 w6",\n {"text": "w7"},\n [8, 9]\n]', [[5, 6], [7], [8, 9]]),
        ("a.json", b"[5, 6]", [[5, 6]]),
        (
            "a.json",
            b'{"input_ids": [[0, 5], [6, 7]], "attention_mask": [[0, 1], [1, 1]]}',
            [[5], [6, 7]],
        ),
        ("a.jsonl", b'{"input_ids": [5, 6, -100], "attention_mask": [1, 1, 0]}', [[5, 6]]),
        ("a.txt", b"\xef\xbb\xbfw5 w6\r\nw7\r\n", [[5, 6, 7]]),
        ("a.jsonl", b'{"text": "w5 w6 w7"}\n{"input_ids": [9], "id": 1}', [[5, 6, 7], [9]]),
        (
            "A.JSONL",
            b'\xef\xbb\xbf\r\n{"text": "w5\xe2\x80\xa8w6 w7"}\r\n \r\n{"input_ids": [9]}\r\n\r\n',
            [[5, 6, 7], [9]],
        ),
    ],
)
def test_prompt_files(run, folder, tmp_path, name, content, prompts):
    (tmp_path / name).write_bytes(content)
    result = json.loads(
        run("prefill", "--model", folder, "--prompt-file", tmp_path / name, "--json").out
    )
    likeliest = tiny().prefill(prompts).logits[:, -1].argmax(1).tolist()
    assert (result["format"], result["tokens"], result["random_weights"]) == (
        1,
        list(map(len, prompts)),
        False,
    )
    assert [(row[0]["id"], row[0]["text"]) for row in result["next_tokens"]] == [
        (n, f"w{n}") for n in likeliest
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b" \n", "is empty"),
        ("text".encode("utf-16"), "not UTF-8"),
        (b'{"input_ids": [1]}\n{"input_ids": [1', "line 2: this is not valid JSON"),
        ("text".encode("utf-16-le"), "NUL bytes"),
        (b'{"input_ids": [' + b"9" * 5000 + b"]}", "far too large"),
        (b'{"input_ids": [' + b"9" * 50 + b"]}", "outside the vocabulary"),
        (b"[" * 5000, "nested too deeply"),
        (b'{"input_ids": [1, 2], "attention_mask": [1]}', "line 1: attention_mask and input_ids"),
        (b'{"prompt": "w1"}', 'line 1: expected either "text"'),
        (b'{"text": "\\ud83d"}', "half of a surrogate pair"),
        (b'{"input_ids": [1.5]}', "a list of integers"),
        (b'{"input_ids": [99999]}', "outside the vocabulary"),
        (b'{"text": "w1"}', "has no tokenizer.json"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_prompt_file(run, tmp_path, content, cause):
    (tmp_path / "a.jsonl").write_bytes(content)
    result = run("prefill", "--model", "tiny", "--prompt-file", tmp_path / "a.jsonl")
    assert (result.code, result.out, result.err.count("\n")) == (2, "", 1)
    assert cause in result.err


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("prefill --seqlen 32G", "such as 4096 or 32K"),
        ("prefill --seqlen 5M", "above the limit"),
        ("prefill --prompt-file absent.txt", "No such file"),
        ("prefill --batch 0", "at least 1"),
        (
            "prefill --strict --seqlen 9",
            "search --method sparse --no-offload --batch 1 --seqlen 12`",
        ),
        ("bench --budget 1,2,3", "total,select,local,init"),
        ("search --method quick", "must be one of"),
        ("search --trials 0", "at least 1"),
    ],
)
def test_a_mistake_exits_2_with_one_line(run, command, cause):
    result = run(*command.split(), "--model", "tiny")
    assert (result.code, result.err.count("\n")) == (2, 1)
    assert cause in result.err


@pytest.mark.parametrize(
    ("size", "cause"), [(1 << 30, "64 MiB for a prompt file"), (17 << 20, "limit of 16 MiB")]
)
def test_a_huge_prompt_is_refused_before_the_tokenizer_sees_it(run, folder, tmp_path, size, cause):
    with (tmp_path / "a.txt").open("wb") as file:
        file.write(b"w1 " * (6 << 20))
        file.truncate(size)
    assert cause in run("prefill", "--model", folder, "--prompt-file", tmp_path / "a.txt").err
