"""The process that prepares and serves one chat model, until its stdin closes.

llama.cpp cannot be stopped with a request in flight, and it aborts on some bad files, so it gets a process
of its own. Its stdout carries llama.cpp's log, and one line of JSON: `url` and `key`, or `error`.
"""

from __future__ import annotations

import json
import os
import secrets
import sys
import threading
import time
from pathlib import Path
from typing import Any

from espy.providers.local.server import REPORT
from espy.providers.local.weights import find_gguf


def main(name: str, context: int, slots: int, threads: int) -> None:
    """Serve the model, and report how that went."""
    threading.Thread(target=_exit_with_parent).start()
    try:
        path = find_gguf(name)
        os.dup2(1, 2)  # The user has seen the progress bars. From here, the parent reads stderr too.
        key = secrets.token_urlsafe()  # Without one, any web page could call the server.
        server = _start(path, key, context, slots, threads)
    except Exception as error:
        _report(error=str(error) if isinstance(error, OSError | ValueError) else repr(error))
        os._exit(1)
    _report(url=f"{server.listening_address}/v1", key=key)
    threading.Event().wait()


def _exit_with_parent() -> None:
    # This read returns when the parent ends, even if it is killed, because the system closes the pipe.
    os.read(0, 1)
    os._exit(0)


def _report(**fields: str) -> None:
    os.write(1, f"\n{REPORT}{json.dumps(fields)}\n".encode())


def _start(path: Path, key: str, context: int, slots: int, threads: int) -> Any:
    import xllamacpp  # type: ignore[import-untyped]

    params = xllamacpp.CommonParams()
    params.model.path = str(path)
    if hasattr(params, "hostnames"):
        params.hostnames = ["127.0.0.1"]
    else:  # Older versions listen on one address.
        params.hostname = "127.0.0.1"
    params.api_keys = [key]
    params.ui = False
    params.verbosity = 1  # Errors only.
    # Each slot has a whole context of its own. In a shared one, requests that overflow it together all fail.
    params.n_parallel = slots
    params.n_ctx = context * slots
    params.kv_unified = False
    params.cache_ram_mib = 512  # A cache of prompts, for forks that take turns in one slot.
    params.cpuparams.n_threads = threads
    params.cpuparams_batch.n_threads = threads
    # If a conversation ends with a reply, write a new one as hosted models do, and do not continue it.
    params.prefill_assistant = False
    try:
        return xllamacpp.Server(params)
    except RuntimeError as error:
        time.sleep(0.2)  # Another thread writes llama.cpp's log, which holds the reason.
        raise ValueError(f"llama.cpp could not start on {path}. Its log says:") from error


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
