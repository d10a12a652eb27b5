"""Open models on this computer: chat through a llama.cpp child process, embeddings through ONNX Runtime.

Importing this package needs no extra and loads none.
"""

from espy.providers.local.embedding import embed
from espy.providers.local.quirks import adapt
from espy.providers.local.server import serve
from espy.providers.local.source import DEFAULT_CHAT, DEFAULT_EMBEDDING

__all__ = ["DEFAULT_CHAT", "DEFAULT_EMBEDDING", "adapt", "embed", "serve"]
