"""`nosa-tune export` and `nosa-tune import`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from nosa_tune.cli import common


def export(db: common.DbFlag = None) -> None:
    """Print the database's winners and plans as JSON."""
    from nosa_tune.db import exchange
    from nosa_tune.db.store import Store, database_path

    print(exchange.dumps(Store(database_path(db), writable=False).results()), end="")


def import_(
    file: Annotated[Path, Argument(help="What `export` printed.")],
    template: common.TemplatesFlag = None,
    db: common.DbFlag = None,
) -> None:
    """Merge an export into the database. A held result stays unless the new one is fresher or faster."""
    from nosa_tune.api.custom import find_template
    from nosa_tune.db import exchange
    from nosa_tune.db.store import Store, database_path
    from nosa_tune.search.plans.catalogue import check_records, worth_importing

    incoming, custom = exchange.read(file), list(map(find_template, template or ()))
    check_records(incoming, custom)  # an invalid file creates no database
    store = Store(database_path(db), writable=True)
    taken = worth_importing(incoming, store.results(), custom)
    store.save(*taken.winners, *taken.plans)
    print(f"Took {len(taken.winners)} of the {len(incoming.winners)} winners, and {len(taken.plans)} plans.")
