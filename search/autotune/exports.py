"""The exports that `winners=` names. They are read under the user's database, and never written."""

import warnings
from functools import cache
from pathlib import Path
from typing import NamedTuple

from nosa_tune.db import exchange
from nosa_tune.db.records import Winner
from nosa_tune.errors import InputError


class Exports(NamedTuple):
    winners: list[Winner]
    faults: dict[Path, str]  # of the files that could not be read


@cache
def read_exports(paths: tuple[str, ...]) -> Exports:
    """Reads files, or folders of them. One that is missing or damaged costs a warning."""
    files: list[Path] = []
    for path in map(Path, paths):
        if not path.exists():
            warnings.warn(
                f"there are no winners at {path}, so kernels are tuned here", stacklevel=1
            )
        files += [path] if path.is_file() else sorted(path.glob("*.json"))

    exports = Exports([], {})
    for file in files:
        try:
            exports.winners.extend(exchange.read(file).winners)
        except InputError as error:
            exports.faults[file] = str(error)
            warnings.warn(f"{error}. Its winners are not used.", stacklevel=1)
    return exports
