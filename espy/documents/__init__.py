"""Reading PDF, Word, PowerPoint, Excel and HTML files as text."""

from espy._exports import publish as _publish
from espy.documents.page import DocumentError, Page
from espy.documents.reading import MAX_DOCUMENT_BYTES, SUFFIXES, read_document

__all__ = ["MAX_DOCUMENT_BYTES", "SUFFIXES", "DocumentError", "Page", "read_document"]

_publish(__name__, [globals()[name] for name in __all__])
