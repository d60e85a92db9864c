"""`nosa-tune export` and `nosa-tune import`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nosa_tune.cli import common
from nosa_tune.errors import InputError


def export(
    kernel: Annotated[
        list[str] | None,
        Option(help="Only the winners of kernels whose names hold this text; may be repeated."),
    ] = None,
    out: Annotated[
        Path | None,
        Option(help="Update this file in place of printing. What it holds for other keys stays."),
    ] = None,
    db: common.DbFlag = None,
) -> None:
    """Print the database's winners and plans as JSON, or update a file with them."""
    from nosa_tune.db import exchange
    from nosa_tune.db.records import Results
    from nosa_tune.db.store import Store, database_path

    results = Store(database_path(db), writable=False).results()
    if kernel:
        named = [
            winner for winner in results.winners if any(part in winner.template for part in kernel)
        ]
        if not named:
            raise InputError(
                f"no kernel with a winner has {' or '.join(map(repr, kernel))} in its name"
            )
        results = Results(tuple(map(exchange.without_local_paths, named)), ())
    if out is None:
        print(exchange.dumps(results), end="")
    else:
        exchange.update(out, results)


def import_(
    file: Annotated[Path, Argument(help="What `export` printed.")],
    template: common.TemplatesFlag = None,
    db: common.DbFlag = None,
) -> None:
    """Merge an export into the database.

    A held result stays unless the new one is fresher or faster.
    """
    from nosa_tune.api.custom import find_template
    from nosa_tune.db import exchange
    from nosa_tune.db.store import Store, database_path
    from nosa_tune.search.plans.catalogue import check_records, worth_importing

    incoming = exchange.read(file)
    custom = list(map(find_template, template or ()))
    check_records(incoming, custom)  # an invalid file creates no database
    store = Store(database_path(db), writable=True)
    taken = worth_importing(incoming, store.results(), custom)
    store.save(*taken.winners, *taken.plans)
    print(
        f"Took {len(taken.winners)} of the {len(incoming.winners)} winners, "
        f"and {len(taken.plans)} plans."
    )
