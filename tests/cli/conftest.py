import sys
import warnings
from types import SimpleNamespace

import pytest

from nosa_tune.cli.main import main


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
