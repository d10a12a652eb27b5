"""Computes embeddings on this computer, with an ONNX model."""

from __future__ import annotations

import json
import math
import os
import threading
from collections.abc import Sequence
from typing import Any

import anyio.to_thread

from espy._concurrency import in_forked_child
from espy.errors import MissingExtraError, needs_extra
from espy.providers.local import settings
from espy.providers.local.source import load_error, locate

_MODELS = ("onnx/model.onnx", "model.onnx")
_POOLING = "1_Pooling/config.json"
_MAX_TOKENS = 512
_BATCH = 16  # A call can be cancelled after each batch of this many texts.
_encoders: dict[str, _Encoder] = {}
_loading = threading.Lock()
# In a forked process, these are kept because freeing one would wait for threads that are gone.
_parents_encoders: list[_Encoder] = []


async def embed(name: str, texts: Sequence[str]) -> tuple[list[list[float]], int]:
    """A vector of length 1 for each text, and the number of tokens read.

    Raises:
        ProviderError: The model could not be found, downloaded or loaded.
        MissingExtraError: The `local` extra is not installed.
    """
    encoder = _encoders.get(name) or await anyio.to_thread.run_sync(_load, name, abandon_on_cancel=True)
    results: list[tuple[list[float], int]] = []
    for start in range(0, len(texts), _BATCH):
        results += await anyio.to_thread.run_sync(encoder.encode_all, texts[start : start + _BATCH])
    return [vector for vector, _ in results], sum(tokens for _, tokens in results)


def _load(name: str) -> _Encoder:
    threads = settings.threads()
    with _loading:
        if name not in _encoders:
            try:
                _encoders[name] = _Encoder(name, threads)
            except MissingExtraError:
                raise
            except Exception as error:  # ONNX Runtime's errors share no narrower base.
                raise load_error(name, error) from error
        return _encoders[name]


class _Encoder:
    def __init__(self, name: str, threads: int) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime sends telemetry by default.
        with needs_extra("local", "A local embedding model"):
            import huggingface_hub  # noqa: F401
            import onnxruntime  # type: ignore[import-untyped]
            import tokenizers

        source, named = locate(name)
        wanted = (named,) if named else _MODELS
        # Ask the hub only if the files are not on disk yet.
        for listing in (source.at_hand, source.listed):
            files = listing()
            model = next((file for file in wanted if file in files), None)
            if model and "tokenizer.json" in files:
                break
        else:
            raise ValueError(f"An embedding model needs tokenizer.json and {' or '.join(wanted)}.")
        pooling = json.loads(source.fetch(_POOLING).read_bytes()) if _POOLING in files else {}
        self.first_token_only = bool(pooling.get("pooling_mode_cls_token"))
        tokenizer: Any = tokenizers.Tokenizer.from_file(str(source.fetch("tokenizer.json")))
        if hasattr(tokenizer, "compile"):
            tokenizer.padding = None
            tokenizer.truncation = None
            tokenizer = tokenizer.compile()
        else:  # tokenizers before 1.0
            tokenizer.no_padding()
            tokenizer.no_truncation()
        self.tokenizer = tokenizer
        # The tokens that the model expects before and after every text.
        marks = list(tokenizer.encode("").ids)
        opening = sum(own == other for own, other in zip(marks, tokenizer.encode("a").ids, strict=False))
        self.opening = marks[:opening]
        self.closing = marks[opening:]
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self.session = onnxruntime.InferenceSession(source.fetch(model), options, ["CPUExecutionProvider"])
        self.inputs = [each.name for each in self.session.get_inputs()]
        # Run it once, so that a model of the wrong kind fails while loading.
        self.encode("A short test.")

    def encode_all(self, texts: Sequence[str]) -> list[tuple[list[float], int]]:
        # Each text is run alone. That needs no padding, and a vector never depends on the other texts.
        return [self.encode(text) for text in texts]

    def encode(self, text: str) -> tuple[list[float], int]:
        """A text that is too long for the model is read in equal parts, whose vectors are averaged."""
        import numpy as np

        text = text.encode(errors="replace").decode()  # The tokenizer rejects lone surrogates.
        ids = list(self.tokenizer.encode(text).ids)
        words = ids[len(self.opening) : len(ids) - len(self.closing)]
        room = _MAX_TOKENS - len(self.opening) - len(self.closing)
        parts = np.array_split(words, max(1, math.ceil(len(words) / room)))
        total: Any = sum(self._vector([*self.opening, *part, *self.closing]) for part in parts)
        return (total / np.linalg.norm(total)).tolist(), len(ids)

    def _vector(self, tokens: list[int]) -> Any:
        import numpy as np

        ids = np.array([tokens], dtype=np.int64)
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        inputs = {name: feed[name] for name in self.inputs if name in feed}
        states: Any = self.session.run(None, inputs)[0][0]
        if states.ndim == 2:  # There is a row for each token, unless the model has pooled them itself.
            states = states[0] if self.first_token_only else states.mean(axis=0)
        return states / np.linalg.norm(states)


def _start_afresh() -> None:
    """A forked process loads its own models, because ONNX Runtime's threads stay with the parent."""
    global _loading
    _loading = threading.Lock()
    _parents_encoders.extend(_encoders.values())
    _encoders.clear()


in_forked_child(_start_afresh)
