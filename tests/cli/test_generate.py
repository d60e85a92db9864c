import json

import pytest

from nosa_tune.engine.decoder import Decoder
from tests.support.models import tiny


def test_text_is_printed_as_it_comes(run, folder, monkeypatch):
    step = Decoder.__call__
    [ids] = tiny().generate([[5, 6, 7]], max_new_tokens=3)
    monkeypatch.setattr(
        Decoder, "__call__", lambda *arguments: (print("|", end=""), step(*arguments))[1]
    )
    result = run("generate", "w5 w6 w7", "--model", folder, "--max-new-tokens", 3)
    assert (result.code, result.out) == (0, " w{}|| w{} w{}\n".format(*ids))


def test_a_batch_with_no_tokenizer_gives_ids(run, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"input_ids": [5, 6]}\n{"input_ids": [9]}\n')
    flags = (
        "--model=tiny",
        "--prompt-file",
        tmp_path / "a.jsonl",
        "--max-new-tokens=4",
        "--temperature=1",
        "--seed=3",
    )
    want = tiny().generate([[5, 6], [9]], max_new_tokens=4, temperature=1, seed=3)
    assert [
        one["ids"] for one in json.loads(run("generate", *flags, "--json").out)["outputs"]
    ] == want
    result = run("generate", *flags)
    assert result.out.endswith(f"--- prompt 1\n{' '.join(map(str, want[1]))} \n")
    assert "random weights" in result.err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "either a prompt or --prompt-file"),
        ([""], "is empty"),
        (["caf\udce9"], "not UTF-8"),
        (["w1", "--top-p=0.9"], "needs a temperature"),
        (["w1", "--pool-blocks=9"], "with offload"),
    ],
)
def test_a_mistake_exits_2(run, folder, arguments, cause):
    result = run("generate", "--model", folder, *arguments)
    assert result.code == 2
    assert cause in result.err
