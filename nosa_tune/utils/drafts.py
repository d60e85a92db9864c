"""Writing a file whole or not at all."""

import errno
import fcntl
import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from nosa_tune.errors import InputError


@contextmanager
def replacing(path: Path, *, private: bool = False) -> Iterator[BinaryIO]:
    """Opens a draft that takes the file's place at the end, so a failure leaves the old one whole.

    A link stays a link, and a file keeps its permissions. A new file that is `private` is for its
    owner alone.
    """
    target = Path(os.path.realpath(path))
    prefix = f".{target.name[:48]}."
    try:
        if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
            raise OSError(errno.EACCES, "it is read-only, or no regular file")
        _remove_abandoned_drafts(target.parent, prefix)
        with tempfile.TemporaryDirectory(".draft", prefix, target.parent) as folder:
            draft_path = Path(folder) / "draft"
            draft_path.touch(mode=0o600 if private else 0o666)
            with draft_path.open("wb") as draft:
                with suppress(OSError):  # not every file system has locks
                    fcntl.flock(draft, fcntl.LOCK_EX)
                yield draft
                draft.flush()
                if target.exists():
                    shutil.copymode(target, draft_path)
                draft_path.replace(target)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error


def write_file(path: Path, contents: bytes) -> None:
    with replacing(path) as draft:
        draft.write(contents)


def _remove_abandoned_drafts(folder: Path, prefix: str) -> None:
    """Removes what killed writers left. A live one locks its draft before it writes a byte."""
    for path in folder.glob(f"{glob.escape(prefix)}*.draft/draft"):
        with suppress(OSError), path.open("rb") as draft:
            if path.stat().st_size:
                fcntl.flock(draft, fcntl.LOCK_SH | fcntl.LOCK_NB)
                path.unlink()
                path.parent.rmdir()
