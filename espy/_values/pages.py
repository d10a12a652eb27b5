"""Counts the pages of a PDF well enough to reserve tokens for it, without parsing it."""

import re
import zlib
from contextlib import suppress

_PAGE = re.compile(rb"/Type\s*/Page\b")
# Since PDF 1.5, the objects that describe pages may be compressed inside an object stream.
_OBJECT_STREAM = re.compile(rb"/ObjStm\b.{0,300}?stream\r?\n", re.DOTALL)
_MOST_UNPACKED_BYTES = 64 * 2**20
_MOST_PACKED_BYTES = 2**20
_MOST_STREAMS = 1000


def count_pages(pdf: bytes) -> int:
    """The number of pages, or 0 if it can't be told. A page that was edited in place may count twice."""
    pages = len(_PAGE.findall(pdf))
    room = _MOST_UNPACKED_BYTES
    for index, stream in enumerate(_OBJECT_STREAM.finditer(pdf)):
        if room <= 0 or index == _MOST_STREAMS:
            return 0
        packed = pdf[stream.end() : stream.end() + _MOST_PACKED_BYTES]
        with suppress(zlib.error):  # The stream is encrypted, or is not compressed.
            objects = zlib.decompressobj().decompress(packed, room)
            room -= len(objects)
            pages += len(_PAGE.findall(objects))
    return pages
