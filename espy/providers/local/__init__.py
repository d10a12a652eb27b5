"""Runs open models on this computer: chat in a llama.cpp child process, and embeddings in ONNX Runtime.

This package can be imported without the `local` extra. Its libraries are loaded on first use.
"""

from espy.providers.local.adapting import adapt
from espy.providers.local.embedding import embed
from espy.providers.local.server import serve
from espy.providers.local.source import DEFAULT_CHAT, DEFAULT_EMBEDDING

__all__ = ["DEFAULT_CHAT", "DEFAULT_EMBEDDING", "adapt", "embed", "serve"]
