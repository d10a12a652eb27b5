"""The parts of a message's content that are not text."""

from __future__ import annotations

import base64
import io
import os
import re
from collections.abc import Mapping
from typing import Any, Self, TypeAlias
from urllib.parse import unquote, urlsplit

import attrs

MAX_IMAGE_BYTES = 32 * 2**20
MAX_FILE_BYTES = 50 * 10**6
PDF = "application/pdf"
_PDF_SIGNATURE = rb"(\xef\xbb\xbf)?\s*%PDF-"
_TEXT_TYPES = r"text/.*|application/(.*\+)?(json|xml|yaml)"
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
}


@attrs.frozen(init=False, repr=False)
class Image:
    """A PNG, JPEG, GIF or WebP picture of at most 32 MiB: `Image(path)`, `Image(data)` or `Image(url)`.

    A file is read at once. An http(s) URL is passed to the provider, never fetched by espy.
    """

    data: bytes | None
    url: str | None
    media_type: str | None

    def __init__(self, source: str | os.PathLike[str] | bytes, media_type: str | None = None) -> None:
        if isinstance(source, str) and source.lower().startswith(("http://", "https://")):
            self.__attrs_init__(None, source, media_type)
            return
        name = "The image"
        if isinstance(source, bytes | bytearray | memoryview):
            data = bytes(source)
        elif isinstance(source, str) and source.startswith("data:"):
            header, _, encoded = source.partition(",")
            data = base64.b64decode(encoded)
            media_type = media_type or header.removeprefix("data:").split(";")[0]
        else:
            name = os.fspath(source)
            with open(os.path.expanduser(name), "rb") as file:
                data = file.read(MAX_IMAGE_BYTES + 1)
        if len(data) > MAX_IMAGE_BYTES:
            raise ValueError(f"{name} is over the limit of {MAX_IMAGE_BYTES >> 20} MiB. Scale it down.")
        media_type = next((kind for kind, magic in _SIGNATURES.items() if re.match(magic, data)), media_type)
        if not media_type:
            raise ValueError(f"{name} is not a PNG, JPEG, GIF or WebP. Convert it, or give its media_type.")
        self.__attrs_init__(data, None, media_type)

    @classmethod
    def from_path(cls, path: str | os.PathLike[str]) -> Self:
        """The picture in a file, whatever its name looks like."""
        return cls(os.path.abspath(os.path.expanduser(path)))

    @classmethod
    def from_bytes(cls, data: bytes, media_type: str | None = None) -> Self:
        """The picture in `data`."""
        return cls(bytes(data), media_type)

    @classmethod
    def from_url(cls, url: str) -> Self:
        """The picture at an http(s) or data URL. Never reads a file, so `url` may be untrusted."""
        if not (url.startswith("data:") or url.lower().startswith(("http://", "https://"))):
            raise ValueError(f"{url[:80]!r} is not an http, https or data URL.")
        return cls(url)

    def to_url(self) -> str:
        """Its own URL, or a data URL of its bytes."""
        return self.url or f"data:{self.media_type};base64,{base64.b64encode(self.data or b'').decode()}"

    def __repr__(self) -> str:
        if self.url:
            return f"Image({self.url!r})"
        return f"Image(<{self.media_type}, {len(self.data or b'')} bytes>)"


@attrs.frozen(init=False, repr=False)
class File:
    """A PDF or a UTF-8 text file of at most 50 MB: `File(path)`, `File(data)` or `File(url)`.

    A file is read at once. An http(s) URL is passed to the provider, never fetched by espy, and is taken
    to be a PDF unless `media_type` says otherwise. The model sees `name`, by default the file's own.
    """

    data: bytes | None
    url: str | None
    media_type: str
    name: str

    def __init__(
        self, source: str | os.PathLike[str] | bytes, media_type: str | None = None, name: str | None = None
    ) -> None:
        if not isinstance(media_type, str | None) or not isinstance(name, str | None):
            raise TypeError("A File's media_type and name are strings.")
        if isinstance(source, str) and source.lower().startswith(("http://", "https://")):
            name = name or unquote(urlsplit(source).path.rpartition("/")[2]) or "document"
            self.__attrs_init__(None, source, media_type or PDF, name)
            return
        if isinstance(source, bytes | bytearray | memoryview):
            data = bytes(source)
        elif isinstance(source, str) and source.startswith("data:"):
            header, _, encoded = source.partition(",")
            data = base64.b64decode(encoded)
            media_type = media_type or header.removeprefix("data:").split(";")[0]
        else:
            name = name or os.path.basename(source)
            with open(os.path.expanduser(source), "rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(f"{name or 'The file'} is over the limit of {MAX_FILE_BYTES // 10**6} MB.")
        media_type = PDF if re.match(_PDF_SIGNATURE, data) else media_type or "text/plain"
        if re.fullmatch(_TEXT_TYPES, media_type):
            data = _clean_text(data, name or "The file")
        if not data:
            raise ValueError(f"{name or 'The file'} is empty.")
        default_name = "document.pdf" if media_type == PDF else "document"
        self.__attrs_init__(data, None, media_type, name or default_name)

    @property
    def is_text(self) -> bool:
        """Whether it is a text file that has been read. One at a URL has not."""
        return self.data is not None and re.fullmatch(_TEXT_TYPES, self.media_type) is not None

    @property
    def text(self) -> str | None:
        """What a text file says. It is `None` for a PDF, and for a file at a URL."""
        return self.data.decode() if self.data and self.is_text else None

    def to_url(self) -> str:
        """Its own URL, or a data URL of its bytes."""
        return self.url or f"data:{self.media_type};base64,{base64.b64encode(self.data or b'').decode()}"

    def __repr__(self) -> str:
        if self.url:
            return f"File({self.url!r})"
        return f"File(<{self.name}, {self.media_type}, {len(self.data or b'')} bytes>)"


def _clean_text(data: bytes, name: str) -> bytes:
    """Text with no byte order mark and with plain newlines, whichever editor saved it."""
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read().encode()
    except UnicodeDecodeError:
        raise ValueError(
            f"{name} is neither a PDF nor UTF-8 text. Save it as one of those, or use Image for a picture."
        ) from None


Part: TypeAlias = str | Image | File


def part_to_json(part: Part) -> str | dict[str, str]:
    if isinstance(part, File):
        return {"file": part.to_url(), "media_type": part.media_type, "name": part.name}
    return part if isinstance(part, str) else {"image": part.to_url()}


def part_from_json(data: str | Mapping[str, Any]) -> Part:
    """The inverse of `part_to_json`. It reads no file, whatever `data` says."""
    if isinstance(data, str):
        return data
    if "file" not in data:
        return Image.from_url(data["image"])
    url = data["file"]
    if not (url.startswith("data:") or url.lower().startswith(("http://", "https://"))):
        raise ValueError(f"{url[:80]!r} is not an http, https or data URL.")
    return File(url, data["media_type"], data["name"])
