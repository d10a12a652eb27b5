"""The parts of a message's content that are not text."""

from __future__ import annotations

import base64
import os
import re
from typing import Self

import attrs

MAX_IMAGE_BYTES = 32 * 2**20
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
