"""The user's program under `nosa-tune run`: finding it, and waiting for it."""

import ctypes
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import FrameType
from typing import NoReturn

from typer import Exit

from nosa_tune.errors import InputError

FORWARDED = (
    signal.SIGTERM,
    signal.SIGINT,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
)
FROM_THE_KEYBOARD = signal.SIGINT, signal.SIGQUIT
PR_SET_PDEATHSIG = 1  # Linux sends the program this signal when we end
POLL_SECONDS = 0.05
KILLED = 128  # plus the signal's number is the status that a shell gives


def command_for(program: list[str], *, is_module: bool) -> list[str]:
    """Makes the command line. A Python script runs in this interpreter.

    Any other command is sought beside this interpreter, and then on `PATH`.
    """
    name, *arguments = program
    if is_module:
        return [sys.executable, "-m", *program]
    if _is_python(Path(name)):
        return [sys.executable, *program]
    executable = shutil.which(name, path=Path(sys.executable).parent) or shutil.which(name)
    if executable is None:
        raise InputError(f"there is no script {name}, and no such command; for a module, use -m")
    return [executable, *arguments]


def wait_for(command: list[str], environment: dict[str, str]) -> int:
    """Runs the program, and returns its exit status, or minus the signal that ended it.

    Signals that are meant to end the job reach it.
    """
    prctl = ctypes.CDLL(None).prctl
    process = subprocess.Popen(
        command,
        env=environment,
        close_fds=False,  # the program may be meant to read one, as with `<(…)` in a shell
        preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGKILL),
    )

    def forward(number: int, frame: FrameType | None) -> None:
        # In the foreground, the terminal has sent the program this signal too.
        if not (number in FROM_THE_KEYBOARD and _is_in_the_foreground()):
            process.send_signal(number)

    for number in FORWARDED:
        signal.signal(number, forward)
    # Python runs a handler only between statements of the main thread. An endless wait would put
    # it off for a signal that came just before the wait, or that another thread took.
    while process.poll() is None:
        time.sleep(POLL_SECONDS)
    return process.returncode


def end_as_it_did(status: int) -> NoReturn:
    """Ends this process with the program's status, or by its signal."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the program has left its own dump
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    raise Exit(shell_status(status))


def shell_status(status: int) -> int:
    return KILLED - status if status < 0 else status


def _is_python(path: Path) -> bool:
    if path.is_dir():
        return (path / "__main__.py").exists()
    if not path.is_file() or path.suffix == ".py" or not os.access(path, os.X_OK):
        return path.exists()
    with path.open("rb") as file:
        first_line = file.readline(256)
    return b"python" in first_line or not first_line.startswith((b"#!", b"\x7fELF"))


def _is_in_the_foreground() -> bool:
    try:
        return os.tcgetpgrp(sys.stderr.fileno()) == os.getpgrp()
    except OSError:  # it has no terminal
        return False
