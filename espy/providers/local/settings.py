"""Reads the environment variables that limit a local model's memory and CPU use."""

import os


def context() -> int:
    """The tokens that one request and its reply may hold."""
    return _count("ESPY_LOCAL_CONTEXT", 8192)


def slots() -> int:
    """How many requests run at once. The others queue."""
    return _count("ESPY_LOCAL_SLOTS", 1)


def threads() -> int:
    """How many threads the model computes with."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # llama.cpp's threads wait for each other at every step, so one that shares a core stalls them all.
    return _count("ESPY_LOCAL_THREADS", max(1, min(8, cpus // 2)))


def _count(variable: str, default: int) -> int:
    text = os.environ.get(variable, "").strip() or str(default)
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(
            f"{variable} must be a whole number above zero, such as {default}; not {text!r:.40}."
        )
    return int(text)
