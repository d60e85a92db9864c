"""What `nosa-tune run --check` finds.

The program's processes add to one file, which the command then reads.
"""

from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path

import msgspec

FILE = "findings.jsonl"


class CheckStatus(StrEnum):
    PASS = "pass"
    FAULT = "fault"  # a winner is missing, stale, wrong or slower, or an export cannot be read
    UNCHECKED = "unchecked"  # a winner runs, and nothing shows that it is right
    NO_WINNER = "no winner"  # tuning leaves this launch alone, so there is nothing to check

    @property
    def fails(self) -> bool:
        return self in (CheckStatus.FAULT, CheckStatus.UNCHECKED)


class Finding(msgspec.Struct, frozen=True, order=True):
    subject: str
    verdict: CheckStatus
    detail: str = ""
    key: str = ""  # tells apart launches whose subjects read alike


def add(folder: Path, finding: Finding) -> None:
    with (folder / FILE).open("ab") as file:
        file.write(msgspec.json.encode(finding) + b"\n")


def add_unreadable(folder: Path, faults: Mapping[Path, str]) -> None:
    for file, fault in faults.items():
        add(folder, Finding(file.name, CheckStatus.FAULT, fault))


def read(folder: Path) -> list[Finding]:
    """Reads each finding once, however many processes made it."""
    file = folder / FILE
    lines = file.read_bytes() if file.exists() else b""
    return sorted(set(msgspec.json.Decoder(Finding).decode_lines(lines)))
