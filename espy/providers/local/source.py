"""Finds a model's files, in a folder or in a repository of the Hugging Face hub."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import attrs

from espy._values.usage import REFUSED
from espy.errors import ProviderError
from espy.providers.catalog import LOCAL

DEFAULT_CHAT = LOCAL.default_model
DEFAULT_EMBEDDING = LOCAL.default_embedding_model
# Pinned, so that stored vectors stay comparable and an upstream edit cannot break the first run.
_REVISIONS = {
    DEFAULT_CHAT: "bd8a1497065c0d6ba1ef19af6b0d2b14bacf71c2",
    DEFAULT_EMBEDDING: "751bff37182d3f1213fa05d7196b954e230abad9",
}
_ON_HUB = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?<!\.gguf)(?<!\.onnx)(?:/(?P<file>.+\.(?:gguf|onnx)))?")


@attrs.frozen
class Folder:
    """A model's files in a folder of the user's."""

    path: Path

    def at_hand(self) -> list[str]:
        """The files that need no download, as relative paths."""
        found = (path for pattern in ("*", "*/*") for path in self.path.glob(pattern) if path.is_file())
        return sorted(path.relative_to(self.path).as_posix() for path in found)

    def listed(self) -> list[str]:
        """Every file. In a folder, none needs a download."""
        return self.at_hand()

    def fetch(self, file: str) -> Path:
        """The path of a file."""
        return self.path / file


@attrs.frozen
class Repo:
    """Files on the hub. One that has been downloaded is used without asking the hub again."""

    id: str

    @property
    def revision(self) -> str:
        """The commit or branch to read."""
        return _REVISIONS.get(self.id, "main")

    def at_hand(self) -> list[str]:
        """The files that need no download, as relative paths."""
        from huggingface_hub import errors, snapshot_download

        with suppress(errors.LocalEntryNotFoundError):
            path = snapshot_download(
                self.id, revision=self.revision, local_files_only=True, ignore_patterns="*"
            )
            return Folder(Path(path)).at_hand()
        return []

    def listed(self) -> list[str]:
        """Every file, as the hub lists them."""
        from huggingface_hub import list_repo_files

        with self._explaining_failure():
            return sorted(list_repo_files(self.id, revision=self.revision))

    def fetch(self, file: str) -> Path:
        """The path of a file, downloaded with a progress bar if need be."""
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        # Even with local_files_only, hf_hub_download may call the hub to build its user agent.
        cached = try_to_load_from_cache(self.id, file, revision=self.revision)
        if isinstance(cached, str):
            return Path(cached)
        with self._explaining_failure():
            return Path(hf_hub_download(self.id, file, revision=self.revision))

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The client raises its own, httpx's and the system's errors.
            reason = " ".join(str(error).split())
            raise OSError(
                f"It is not on disk, and downloading from the Hugging Face repository {self.id} failed. "
                f"Check the name and the connection, and set HF_TOKEN if the model is gated. ({reason:.400})"
            ) from error


def locate(name: str) -> tuple[Folder | Repo, str | None]:
    """The place that `name` means, and the file in it if it names one. A path that exists comes first."""
    path = Path(name).expanduser().absolute()
    if name and path.is_dir():
        return Folder(path), None
    if path.is_file():
        return Folder(path.parent), path.name
    match = _ON_HUB.fullmatch(name)
    if match:
        return Repo(match["repo"]), match["file"]
    raise ValueError(
        "There is no such file or folder, and it is not a Hugging Face name: "
        "OWNER/REPO, or OWNER/REPO/FILE.gguf."
    )


def load_error(name: str, reason: object) -> ProviderError:
    """The error for a model that did not load."""
    return ProviderError(f"Cannot load the local model {name!r}. {reason}", retryable=False, usage=REFUSED)
