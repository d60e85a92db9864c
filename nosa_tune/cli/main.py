"""The entry point. Results go to stdout and progress to stderr; a user's mistake exits 2 with its cause."""

import sys
import warnings

import typer

from nosa_tune.cli.bench import bench
from nosa_tune.cli.exchange import export, import_
from nosa_tune.cli.generate import generate
from nosa_tune.cli.prefill import prefill
from nosa_tune.cli.refresh import refresh
from nosa_tune.cli.regress import regress
from nosa_tune.cli.report import report
from nosa_tune.cli.search import search
from nosa_tune.cli.show import show
from nosa_tune.errors import NosaTuneError, SearchError

app = typer.Typer(
    help="Tune and run long-context sparse attention.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (search, show, refresh, prefill, generate, bench, regress, report, export, import_):
    app.command(command.__name__.rstrip("_"))(command)


def main() -> None:
    warnings.formatwarning = lambda message, *where, **line: f"warning: {message}\n"
    try:
        app(prog_name="nosa-tune")
    except NosaTuneError as error:
        print("error:", *str(error).split(), file=sys.stderr)
        sys.exit(1 if isinstance(error, SearchError) else 2)
