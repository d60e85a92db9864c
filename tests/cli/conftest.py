import functools
import sys
import warnings
from types import SimpleNamespace

import pytest
import typer.main
from tokenizers import Tokenizer, models, pre_tokenizers

from nosa_tune.cli.main import main
from tests.support.checkpoints import write

# Or each of many runs builds the parser again.
typer.main.get_command = functools.cache(typer.main.get_command)


@pytest.fixture
def run(monkeypatch, capsys, references):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["nosa-tune", *map(str, arguments)])
        monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
        with pytest.raises(SystemExit) as ended:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(code=ended.value.code, out=out, err=err)

    return run


@pytest.fixture
def folder(tmp_path):
    """`tiny` on disk, with a tokenizer for the words w0 to w511."""
    tokenizer = Tokenizer(
        models.WordLevel({f"w{index}": index for index in range(512)}, unk_token="w0")
    )
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.enable_truncation(2)
    tokenizer.save(str(write(tmp_path / "model") / "tokenizer.json"))
    return tmp_path / "model"
