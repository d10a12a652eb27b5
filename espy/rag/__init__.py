"""Retrieval: an index of documents, and a listener that sends its passages with each prompt."""

from espy.rag.index import Embedder, Index
from espy.rag.passage import Passage
from espy.rag.retrieve import Retrieve

__all__ = ["Embedder", "Index", "Passage", "Retrieve"]
