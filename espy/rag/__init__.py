"""Retrieval: an index of documents, and a listener that sends its passages with each prompt."""

from espy._exports import publish as _publish
from espy.rag.few_shot import FewShot
from espy.rag.index import Embedder, Index
from espy.rag.passage import Passage
from espy.rag.retrieve import Retrieve

__all__ = ["Embedder", "FewShot", "Index", "Passage", "Retrieve"]

_publish(__name__, [globals()[name] for name in __all__])
