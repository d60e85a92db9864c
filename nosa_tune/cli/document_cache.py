"""`chat --cache`: a file that keeps a document, once read.

It is the only kind of file that `chat` writes over.
"""

from pathlib import Path

from nosa_tune.api.conversation import Conversation
from nosa_tune.errors import InputError
from nosa_tune.kv_cache.file import DamagedCache, Header, read_header

SIGNATURE = {"made_by": "nosa-tune chat"}


def _is_ours(header: Header) -> bool:
    if header.format == 1:  # which was not signed
        return len(header.read) == 1 and header.notes.keys() - {"system"} == {"document"}
    return "document" in header.notes and header.notes.items() >= SIGNATURE.items()


class DocumentCache:
    """With no document given, it takes the file's. A system message goes with its document."""

    def __init__(self, path: Path, document: str | None, system: str | None) -> None:
        header = read_header(path) if path.exists() else None
        if header and not _is_ours(header):
            raise InputError(
                f"{path} is a cache that chat did not make, so it is left alone; name another file"
            )
        if not (header or (document and path.resolve().parent.is_dir())):
            raise InputError(
                f"{path} holds no document, so --cache needs --document, and a folder that exists"
            )
        saved = header.notes if header else {}
        self._path = path
        self._can_remake = document is not None
        self.document = document or saved["document"]
        self._is_saved = self.document == saved.get("document")
        self.system = saved.get("system") if system is None and self._is_saved else system

    def fill(self, conversation: Conversation) -> str:
        """Puts the document in the conversation's cache and the file, and says what that took."""
        try:
            if self._is_saved:
                conversation.cache = conversation.model.load_cache(self._path)
        except DamagedCache:
            if not self._can_remake:
                raise
        # The same document may have other tokens: after another system message, or if the template
        # prints the date.
        count = conversation.read_document()
        if not count:
            return f"Loaded {conversation.cache.lengths[0]:,} tokens from {self._path}."
        system = {"system": self.system} if self.system else {}
        conversation.cache.save(self._path, notes=SIGNATURE | {"document": self.document} | system)
        return f"Read {count:,} tokens."
