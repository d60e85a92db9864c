"""The entry point.

Results go to stdout and progress to stderr; a user's mistake exits 2 with its cause.

A command imports what it needs when it runs, so that `--help` does not wait for PyTorch.
"""

import gc
import io
import os
import sys
import warnings
from typing import Annotated

import typer

from nosa_tune import __version__
from nosa_tune.cli.bench import bench
from nosa_tune.cli.chat import chat
from nosa_tune.cli.exchange import export, import_
from nosa_tune.cli.fit import fit
from nosa_tune.cli.flags import spread
from nosa_tune.cli.generate import generate
from nosa_tune.cli.prefill import prefill
from nosa_tune.cli.quality import quality
from nosa_tune.cli.refresh import refresh
from nosa_tune.cli.regress import regress
from nosa_tune.cli.report import report
from nosa_tune.cli.run import SETTINGS, run
from nosa_tune.cli.search import search
from nosa_tune.cli.show import show
from nosa_tune.errors import NosaTuneError, NotFiniteError, SearchError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    search,
    show,
    refresh,
    prefill,
    generate,
    chat,
    fit,
    quality,
    bench,
    regress,
    report,
    export,
    import_,
):
    app.command(command.__name__.rstrip("_"))(spread(command))
app.command(context_settings=SETTINGS)(run)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"nosa-tune {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    """Tune and run long-context sparse attention."""


def main() -> None:
    gc.set_threshold(50_000)  # or much of a short command goes to scanning PyTorch's objects
    warnings.formatwarning = lambda message, *where, **line: f"warning: {message}\n"
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            app(prog_name="nosa-tune")
        finally:
            _flush()
    except (NosaTuneError, OSError, MemoryError) as error:
        print("error:", *(str(error) or "out of memory").split(), file=sys.stderr)
        sys.exit(1 if isinstance(error, SearchError | NotFiniteError) else 2)


def _flush() -> None:
    try:
        sys.stdout.flush()
    except OSError as error:
        # Or Python would try again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            raise
