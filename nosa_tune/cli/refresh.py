"""`nosa-tune refresh`."""

import sys
from typing import Annotated

from typer import Exit, Option

from nosa_tune.cli import common


def refresh(
    packaged: Annotated[
        bool, Option("--shipped", help="The package's own plans, not the database's.")
    ] = False,
    template: common.TemplatesFlag = None,
    device: common.DeviceFlag = None,
    db: common.DbFlag = None,
) -> None:
    """Make stale winners fresh where they still hold, without a search.

    Exit 1 if any stays stale.
    """
    from contextlib import closing

    from nosa_tune.api.custom import find_template
    from nosa_tune.db.exchange import ShippedFiles
    from nosa_tune.db.records import Winner
    from nosa_tune.db.store import Store, database_path
    from nosa_tune.report.listing import name_winner
    from nosa_tune.search.core.workers.gpus import local_gpus
    from nosa_tune.search.plans.refreshing import Refresher

    custom = list(map(find_template, template or ()))
    doubts: list[str | None] = []
    store: ShippedFiles | Store
    if packaged:
        store = ShippedFiles()
    else:
        existing = Store(database_path(db), writable=False)  # this creates none
        store = Store(existing.path, writable=True)

    def report(winner: Winner, doubt: str | None) -> None:
        doubts.append(doubt)
        if doubt:
            print(f"{name_winner(winner)} stays stale: {doubt}")
        else:
            store.save(winner)
            print(f"{name_winner(winner)} holds", file=sys.stderr)

    with closing(local_gpus(device)[0]) as workers:
        Refresher(workers, custom).run(store.results().winners, report)
    print(f"Refreshed {doubts.count(None)} of {len(doubts)} stale winners.")
    if any(doubts):
        raise Exit(1)
