"""The manual's examples run, print what it shows, and its links lead somewhere.

A page's shell examples run in order as one script, and then its Python examples as one program.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import typer

from nosa_tune.cli.main import app

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]
NEEDS_A_GPU = "# Needs a GPU. Run on an H100.\n"
PRINTED_ONLY_ON_A_GPU = {"bound"}
INSTALLS = "# Install from a clone"
# A fenced example, and the fenced output that may follow it.
EXAMPLE = re.compile(r"^```(sh|python)\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.M | re.S)
# What must hold after a page's Python examples.
CHECKS = {
    "README.md": 'assert "Paris" in answer',
    "docs/api.md": """
for given in (one_by_one, together):
    assert ["Pepper" in given[0], "1871" in given[1]] == [True, True], given
""",
    "docs/autotune.md": """
import torch
from examples import matmul
matmul.matmul_kernel = checked_autotune(matmul.matmul_kernel.fn)
a, b = torch.randn(2, 20, 20, dtype=torch.float16)
assert torch.allclose(matmul.matmul(a, b).float(), a.float() @ b.float(), atol=0.02)
""",
    "docs/integrations.md": """
assert tokenizer.decode(new_ids[0]).startswith("The capital of France is Paris")
""",
    "docs/templates.md": """
assert kernel.choice(64).source == "database"
assert torch.allclose(out, x.relu().square())
""",
}
LAUNCHES_KERNELS_FROM_PYTHON = {"docs/autotune.md", "docs/templates.md"}


class Example(NamedTuple):
    language: str
    code: str
    output: str


def examples_of(page):
    return [Example(*parts) for parts in EXAMPLE.findall((ROOT / page).read_text())]


def runnable(page):
    left_out = NEEDS_A_GPU, INSTALLS
    return [example for example in examples_of(page) if not example.code.startswith(left_out)]


def words(output):
    """Leaves out numbers and the names of configs' values, which differ from run to run."""
    return set(re.findall(r"\b[A-Z]?[a-z]{3,}\b", output))


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("page", filter(runnable, PAGES))
def test_the_examples_run_and_print_what_the_page_shows(page, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    environment = os.environ | {
        "CUDA_VISIBLE_DEVICES": "",
        "NOSA_TUNE_DB": str(tmp_path / "tuned.db"),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    environment.pop("TRITON_INTERPRET", None)

    def run(*command, **variables):
        done = subprocess.run(
            command,
            cwd=tmp_path,
            env=environment | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=1200,
        )
        assert done.returncode == 0, done.stdout
        return done.stdout

    examples = runnable(page)
    script = [example.code for example in examples if example.language == "sh"]
    printed = run("bash", "-euo", "pipefail", "-c", "\n".join(script))

    program = [example.code for example in examples if example.language == "python"]
    if program:
        (tmp_path / "program.py").write_text("\n".join([*program, CHECKS[page]]))
        printed += run(
            sys.executable,
            "-c",
            "import program",
            TRITON_INTERPRET=str(int(page in LAUNCHES_KERNELS_FROM_PYTHON)),
            PYTHONPATH="examples",
        )

    for example in examples:
        assert words(example.output) - PRINTED_ONLY_ON_A_GPU <= words(printed), printed


def test_the_commands_that_need_a_gpu_have_flags_that_exist():
    examples = [example for page in PAGES for example in examples_of(page)]
    lines = [
        line
        for example in examples
        if example.code.startswith(NEEDS_A_GPU)
        for line in example.code.splitlines()
        if line.startswith("nosa-tune")
    ]
    assert lines
    commands = typer.main.get_command(app).commands
    for line in lines:
        _, name, *arguments = shlex.split(line, comments=True)
        known = {flag for one in commands[name].params for flag in one.opts + one.secondary_opts}
        assert {argument for argument in arguments if argument.startswith("--")} <= known, line


def test_ci_runs_the_readmes_install_command():
    [install] = (example for example in examples_of("README.md") if INSTALLS in example.code)
    assert install.code.splitlines()[-1] in (ROOT / ".ci/run").read_text()


def anchors_of(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_each_link_leads_somewhere(page):
    path = ROOT / page
    for link in re.findall(r"\]\((?!http)([\w.#/-]+)\)", path.read_text()):
        file, _, anchor = link.partition("#")
        target = path.parent / file if file else path
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link
