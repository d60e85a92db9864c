"""The runtime's structure."""

import subprocess
import sys

FIFTH = """
from nosa_tune.runtime.methods.sparse import Sparse

class Fifth(Sparse):
    name, rank = "fifth", 4

METHOD = Fifth()
"""
PROGRAM = """
import pkgutil, sys, torch, triton
found = pkgutil.iter_modules
pkgutil.iter_modules = lambda path, *rest: found(path if rest else path.append(sys.argv[1]) or path, *rest)
import nosa_tune
from nosa_tune.runtime.table import table_rows
fifth, sparse = (nosa_tune.load("tiny", method=name).generate([[1, 2]]) for name in ("Fifth", "sparse"))
print(fifth == sparse, table_rows(None, None)[-1])
"""


def test_a_fifth_method_is_one_new_file(tmp_path, references):
    (tmp_path / "fifth.py").write_text(FIFTH)
    done = subprocess.run([sys.executable, "-c", PROGRAM, tmp_path], capture_output=True, text=True)
    assert done.stdout == "True ('fifth', True)\n", done.stderr
