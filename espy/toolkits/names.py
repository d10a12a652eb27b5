"""Legal, distinct names for tools and arguments that someone else named."""

from __future__ import annotations

import re
import unicodedata
import zlib
from collections.abc import Sequence


def legal_names(wanted: Sequence[str]) -> list[str]:
    """A name matching `[A-Za-z0-9_-]{1,64}` for each of `wanted`, all distinct and the same on every run.

    A name that is already legal is kept by the first to ask for it.
    """
    owners = {
        name: at for at, name in reversed(list(enumerate(wanted))) if re.fullmatch(r"(?a)[\w-]{1,64}", name)
    }
    names = []
    for at, original in enumerate(wanted):
        letters = "".join(c for c in unicodedata.normalize("NFKD", original) if not unicodedata.combining(c))
        name = stem = re.sub(r"(?a)[^\w-]+", "_", letters).strip("_") or "unnamed"
        checksum = zlib.crc32(original.encode(errors="replace"))
        if owners.get(original) == at:
            name = original
        elif len(name) > 64 or name in owners:
            name = f"{stem[:55]}_{checksum:08x}"
        while owners.setdefault(name, at) != at:
            checksum = zlib.crc32(str(at).encode(), checksum)
            name = f"{stem[:55]}_{checksum:08x}"
        names.append(name)
    return names
