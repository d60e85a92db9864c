"""`nosa-tune run`."""

import json
import os
import tempfile
import warnings
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from nosa_tune.cli import common
from nosa_tune.cli.program import command_for, end_as_it_did, shell_status, wait_for
from nosa_tune.errors import InputError

# Whatever follows the script's name is the script's.
SETTINGS = {"allow_interspersed_args": False}


def run(
    program: Annotated[
        list[str],
        Argument(
            metavar="SCRIPT [ARGS]...", help="A Python script or a command, and its arguments."
        ),
    ],
    module: Annotated[
        bool, Option("-m", help="SCRIPT is a module's name, as with python -m.")
    ] = False,
    plain: Annotated[
        bool, Option("--plain", help="Also tune the warps and stages of kernels with no autotuner.")
    ] = False,
    find: Annotated[
        bool, Option("--find", help="As --plain, and also move the tiles that are free to.")
    ] = False,
    profile: Annotated[
        bool, Option("--profile", help="Tune nothing, and show where the GPU's time goes.")
    ] = False,
    only: Annotated[
        list[str] | None, Option(help="Tune only the kernels whose names hold this text.")
    ] = None,
    skip: Annotated[
        list[str] | None, Option(help="Never tune the kernels whose names hold this text.")
    ] = None,
    spaces: Annotated[
        Path | None, Option(help="A Python file whose SPACES names the constants that may move.")
    ] = None,
    winners: Annotated[
        list[Path] | None,
        Option(help="An export, or a folder of them, to read under the database."),
    ] = None,
    check: Annotated[
        bool,
        Option(
            "--check",
            help="Tune nothing. Exit 1 if a winner is missing, stale, wrong, slower or unchecked.",
        ),
    ] = False,
    buckets: Annotated[
        bool, Option("--buckets", help="Close sizes in a key share one winner.")
    ] = False,
    widen: Annotated[
        bool, Option("--widen", help="Also try warps and stages that the author did not list.")
    ] = False,
    trials: Annotated[
        int | None, Option(help="Unlisted configs for each key. Default: 24 to 80.")
    ] = None,
    tune: Annotated[
        bool | None,
        Option("--tune/--no-tune", help="--no-tune takes the nearest winner, or the first config."),
    ] = None,
    tolerance: Annotated[
        float | None, Option(help="The relative error within which configs agree.")
    ] = None,
    timeout: Annotated[
        float | None, Option(help="Seconds after which a config counts as hung. Default: 30.")
    ] = None,
    db: common.DbFlag = None,
) -> None:
    """Run a Python program, and tune its Triton kernels."""
    from nosa_tune.db.store import database_path
    from nosa_tune.search.autotune import ledger, options, summary, table
    from nosa_tune.search.autotune.spaces import read_spaces

    command = command_for(program, is_module=module)
    missing = [path for path in winners or () if not path.exists()]
    if missing:
        raise InputError(f"there are no winners at {missing[0]}")
    chosen = options.inherited() | options.given(
        buckets=buckets or None,
        widen=widen or None,
        trials=trials,
        tune=tune,
        timeout=timeout,
        tolerance=tolerance,
        db=db and database_path(db),
        plain=plain or None,
        find=find or None,
        profile=profile or None,
        only=only or None,
        skip=skip or None,
        spaces=spaces and spaces.absolute(),
        winners=options.paths(winners or None, Path()),
    )
    if spaces:
        read_spaces(chosen["spaces"])
    if check and profile:
        raise InputError("--check and --profile do not go together")
    first_process = {summary.FIRST_PROCESS: str(os.getpid())}
    in_force = options.in_force(chosen)
    if check:
        with tempfile.TemporaryDirectory() as folder:
            status = wait_for(command, _environment(chosen | {"check": folder}))
            passed = _report_findings(Path(folder), in_force.winners)
        raise Exit(shell_status(status) or int(not passed))
    # In production, nothing of ours stands between the program and its caller.
    if not in_force.keeps_its_table:
        os.execve(command[0], command, _environment(chosen) | first_process)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        status = wait_for(command, _environment(chosen | {"job": folder}) | first_process)
        lines = table.merged(ledger.lines_in(Path(folder)))
    summary.conclude(lines, program, in_force)
    end_as_it_did(status)


def _report_findings(folder: Path, exports: tuple[str, ...]) -> bool:
    """Says what `--check` found, and whether it passed."""
    from nosa_tune.search.autotune import findings
    from nosa_tune.search.autotune.exports import read_exports
    from nosa_tune.search.autotune.findings import CheckStatus
    from nosa_tune.search.autotune.summary import say

    with warnings.catch_warnings(action="ignore"):
        findings.add_unreadable(folder, read_exports(exports).faults)
    found = findings.read(folder)
    for finding in found:
        if finding.verdict == CheckStatus.NO_WINNER:
            say(f"{finding.subject} has no winner to check: {finding.detail}")
        elif finding.verdict.fails:
            say(f"{finding.subject}: {finding.detail}")
    passes = sum(finding.verdict == CheckStatus.PASS for finding in found)
    failures = sum(finding.verdict.fails for finding in found)
    say(
        f"{passes} of {passes + failures} winners pass"
        if passes + failures
        else "nothing was checked"
    )
    return passes > 0 and not failures


def _environment(chosen: dict[str, Any]) -> dict[str, str]:
    from nosa_tune.search.autotune import options, startup

    path = os.pathsep.join(filter(None, [*startup.__path__, os.environ.get("PYTHONPATH")]))
    return os.environ | {options.VARIABLE: json.dumps(chosen), "PYTHONPATH": path}
