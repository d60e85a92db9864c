"""The manual's Python examples run, each page's in order as one program."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
CHECKS = {
    "README.md": """
assert "Paris" in answer
assert 0 < len(new_ids[0]) <= 32
""",
    "docs/api.md": """
for given in (one_by_one, together):
    assert ["Pepper" in given[0], "1871" in given[1]] == [True, True], given
""",
}


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("page", CHECKS)
def test_the_examples_run(page, tmp_path):
    examples = re.findall(
        r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL
    )
    (tmp_path / "examples.py").write_text("\n".join([*examples, CHECKS[page]]))
    done = subprocess.run(
        [sys.executable, "examples.py"],
        cwd=tmp_path,
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr.decode()
