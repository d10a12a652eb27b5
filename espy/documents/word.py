"""Reading a Word file, through the HTML that mammoth makes of it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import BinaryIO

import mammoth  # type: ignore[import-untyped]

from espy.documents.html import as_markdown
from espy.documents.page import Page

_STYLES = "p[style-name='Title'] => h1:fresh"


def read(file: BinaryIO) -> Iterator[Page]:
    # A picture keeps only its description. By default its bytes would be copied into the HTML.
    pictures = mammoth.images.img_element(lambda image: {})
    converted = mammoth.convert_to_html(
        file, style_map=_STYLES, include_embedded_style_map=False, convert_image=pictures
    )
    yield Page(as_markdown(converted.value))
