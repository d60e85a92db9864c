"""`nosa-tune run`."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nosa_tune.cli import common
from nosa_tune.errors import InputError

# Whatever follows the script's name is the script's.
SETTINGS = {"allow_interspersed_args": False}


def run(
    program: Annotated[list[str], Argument(metavar="SCRIPT [ARGS]...", help="A Python script, and its arguments.")],
    module: Annotated[bool, Option("-m", help="SCRIPT is a module's name, as with python -m.")] = False,
    buckets: Annotated[bool, Option("--buckets", help="Close sizes in a key share one winner.")] = False,
    widen: Annotated[bool, Option("--widen", help="Also try warps and stages that the author did not list.")] = False,
    trials: Annotated[int | None, Option(help="With --widen: the configs to add for each key. Default: 24.")] = None,
    tune: Annotated[
        bool | None, Option("--tune/--no-tune", help="--no-tune takes the nearest winner, or the first config.")
    ] = None,
    tolerance: Annotated[float | None, Option(help="The relative error within which configs agree.")] = None,
    timeout: Annotated[float | None, Option(help="Seconds after which a config counts as hung. Default: 30.")] = None,
    db: common.DbFlag = None,
) -> None:
    """Run a Python program, and tune each of its triton.autotune kernels as nosa_tune.autotune does."""
    from nosa_tune.db.store import database_path
    from nosa_tune.search.autotune import options, startup, summary

    if not module and not Path(program[0]).exists():
        raise InputError(f"there is no script {program[0]}; for a module, use -m")
    chosen = options.given(
        buckets=buckets or None, widen=widen or None, trials=trials, tune=tune, timeout=timeout,
        tolerance=tolerance, db=db and database_path(db),
    )  # fmt: skip
    environment = os.environ | {
        options.VARIABLE: json.dumps(options.inherited() | chosen),
        summary.FIRST_PROCESS: str(os.getpid()),
        "PYTHONPATH": os.pathsep.join(filter(None, [*startup.__path__, os.environ.get("PYTHONPATH")])),
    }
    os.execve(sys.executable, [sys.executable, *["-m"] * module, *program], environment)
