"""The encoding that a browser means by a page's label."""

from __future__ import annotations

import codecs

# Pages that give the first of these names are really written in the second, which has more characters.
_WIDER = {
    "ascii": "cp1252",
    "iso8859-1": "cp1252",
    "iso8859-9": "cp1254",
    "iso8859-11": "cp874",
    "tis-620": "cp874",
    "gb2312": "gb18030",
    "gbk": "gb18030",
    "euc_kr": "cp949",
    "shift_jis": "cp932",
    "big5": "big5hkscs",
}


def browser_encoding(label: str) -> str:
    """Python's name for it. Raises `LookupError` for a label that it does not know."""
    name = codecs.lookup(label).name
    return _WIDER.get(name, name)
