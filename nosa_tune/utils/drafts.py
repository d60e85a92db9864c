"""Writing a file whole or not at all."""

import errno
import fcntl
import glob
import os
import stat
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from nosa_tune.errors import InputError


@contextmanager
def replacing(path: Path, *, private: bool = False) -> Iterator[BinaryIO]:
    """A draft that takes the file's place at the end.

    An interruption or a full disk leaves the old one whole.

    A link stays a link, and a file keeps its permissions. A new one that is `private` is for its
    owner alone.
    """
    target = Path(os.path.realpath(path))
    try:
        old = target.stat() if target.exists() else None
        if old and not (stat.S_ISREG(old.st_mode) and os.access(target, os.W_OK)):
            raise OSError(errno.EACCES, "it is read-only, or no regular file")
        with _draft(target, 0o600 if private or old else 0o666) as draft:
            yield draft
            if old:
                os.fchmod(draft.fileno(), stat.S_IMODE(old.st_mode))
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error


def write_file(path: Path, contents: bytes) -> None:
    with replacing(path) as draft:
        draft.write(contents)


@contextmanager
def _draft(target: Path, mode: int) -> Iterator[BinaryIO]:
    """It has no name until it is complete, so that even `kill -9` all but never leaves it behind."""
    prefix = f".{target.name[:48]}."
    _remove_abandoned(target.parent.glob(f"{glob.escape(prefix)}{'[0-9a-f]' * 32}.draft"))
    name = target.with_name(f"{prefix}{uuid.uuid4().hex}.draft")
    try:
        descriptor = os.open(target.parent, os.O_TMPFILE | os.O_WRONLY, mode)
        unnamed = True
    except OSError:  # NFS has no unnamed files
        descriptor = os.open(name, os.O_CREAT | os.O_EXCL | os.O_WRONLY, mode)
        unnamed = False
    try:
        with os.fdopen(descriptor, "wb") as draft:
            with suppress(OSError):
                fcntl.flock(draft, fcntl.LOCK_EX)
            yield draft
            draft.flush()
            if unnamed:  # only with a `src_dir_fd` does Python follow the link
                os.link(f"/proc/self/fd/{descriptor}", name, src_dir_fd=descriptor)
            name.replace(target)
    finally:
        name.unlink(missing_ok=True)


def _remove_abandoned(drafts: Iterable[Path]) -> None:
    """A writer that is alive holds a lock on its own."""
    for path in drafts:
        with suppress(OSError), path.open("rb") as draft:
            fcntl.flock(draft, fcntl.LOCK_SH | fcntl.LOCK_NB)
            path.unlink()
