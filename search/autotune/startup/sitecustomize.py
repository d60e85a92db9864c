"""Python imports a module of this name as it starts."""

import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path

if __name__ == "sitecustomize":
    sys.path[:] = [folder for folder in sys.path if folder != str(Path(__file__).parent)]
    if find_spec("nosa_tune"):  # the program may start another environment's Python
        from nosa_tune.search.autotune import patch, summary

        patch.patch_triton()
        summary.print_at_exit()
    # The system's own, which this one hides.
    hidden = PathFinder.find_spec(__name__)
    if hidden and hidden.loader:
        sys.modules[__name__] = module_from_spec(hidden)
        hidden.loader.exec_module(sys.modules[__name__])
