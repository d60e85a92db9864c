"""A model's files on the Hugging Face hub, or in its cache."""

from functools import cached_property
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError, GatedRepoError, RepositoryNotFoundError

from nosa_tune.errors import CheckpointError


class HubRepo:
    def __init__(self, name: str, revision: str | None) -> None:
        self.name = name
        self.revision = revision

    def file(self, name: str) -> Path | None:
        """Fetches a file. Returns None if the repo lacks it or, offline, if the cache does."""
        if name == "config.json":
            return self._config
        commit = self._config.parent.name
        return self._download(name, commit, optional=True)

    @cached_property
    def _config(self) -> Path:
        """The config's path. Its folder is named for the commit that all other files come from."""
        path = self._download("config.json", self.revision, optional=False)
        assert path is not None
        return path

    def _download(self, name: str, revision: str | None, *, optional: bool) -> Path | None:
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, name, revision=revision))
        # The client raises its HTTP library's errors too, which vary by version.
        except Exception as error:
            if optional and isinstance(error, EntryNotFoundError):
                return None
            cause = " ".join(str(error).split())
            if isinstance(error, GatedRepoError):
                cause = (
                    "it is gated; accept its terms on its page, and log in with `hf auth login`. "
                    f"{cause}"
                )
            elif isinstance(error, RepositoryNotFoundError):
                cause = (
                    "it is misspelt, or private; for a private one, log in with `hf auth login`. "
                    f"{cause}"
                )
            raise CheckpointError(
                f"{self.name!r} is not a folder, and the hub did not give its {name}: {cause}"
            ) from error
