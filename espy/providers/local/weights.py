"""Gets the GGUF file of a named model, by downloading and converting it if need be."""

from __future__ import annotations

import hashlib
import json
import os
import re
import sys
from pathlib import Path

from filelock import FileLock

from espy.providers.local.source import Folder, Repo, locate
from espy.storage import cache_folder

_CONVERSION = 1  # Part of each converted file's name: raise it when the converter's output changes.
_SHARD = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
_PREFERRED = ("q4_k_m", "q8_0", "q4", "q5", "q6")
_TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")


def find_gguf(name: str) -> Path:
    """The model's GGUF file, downloaded and converted as far as it needs to be."""
    source, file = locate(name)
    if file:
        return _fetch_shards(source, file)
    converted = _converted_path(source)
    if converted.exists():
        return converted
    # Ask the hub only if no GGUF file is on disk yet.
    for listing in (source.at_hand, source.listed):
        files = listing()
        file = _choose(files)
        if file:
            return _fetch_shards(source, file)
    converted.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(converted.with_suffix(".lock")):
        if not converted.exists():  # Another process may have converted it while this one waited.
            _convert(name, source, files, converted)
    return converted


def _choose(files: list[str]) -> str | None:
    """The GGUF file with the most preferred quantization, if there is any GGUF file."""

    def rank(file: str) -> list[bool]:
        return [kind not in file.lower() for kind in _PREFERRED]

    # An mmproj file is a vision adapter, not a model.
    return min((f for f in files if f.endswith(".gguf") and "mmproj" not in f), key=rank, default=None)


def _fetch_shards(source: Folder | Repo, file: str) -> Path:
    """Fetch a file, or all the parts of a split one. Return the path of the first part."""
    shard = _SHARD.search(file)
    if not shard:
        return source.fetch(file)
    stem = file[: shard.start()]
    count = shard[2]
    paths = [source.fetch(f"{stem}-{number:05}-of-{count}.gguf") for number in range(1, int(count) + 1)]
    return paths[0]


def _converted_path(source: Folder | Repo) -> Path:
    if isinstance(source, Repo):
        label = source.id.replace("/", "--")
        identity = source.revision
    else:
        # A folder's files may change, as when a fine-tune is saved again.
        stats = [(file, source.fetch(file).stat()) for file in source.at_hand()]
        read = (".json", ".jinja", ".safetensors", ".gguf")
        stamps = [(file, stat.st_size, stat.st_mtime_ns) for file, stat in stats if file.endswith(read)]
        label = source.path.name
        identity = repr((source.path.resolve(), stamps))
    cache = cache_folder() / "models"
    return cache / f"{label}-{hashlib.sha256(identity.encode()).hexdigest()[:12]}-v{_CONVERSION}.gguf"


def _convert(name: str, source: Folder | Repo, files: list[str], target: Path) -> None:
    from espy.providers.local import granite

    weights = [file for file in files if re.fullmatch(r"model[\d\w-]*\.safetensors", file)]
    if not weights or not {"config.json", "tokenizer.json"} <= set(files):
        raise ValueError("It has no .gguf file, nor a config.json, tokenizer.json and model.safetensors.")
    config_path = source.fetch("config.json")
    config = json.loads(config_path.read_bytes())
    if not granite.is_supported(config):
        raise ValueError(
            f"It has no .gguf file, and espy converts only the dense Granite 4.0 models, not this "
            f"{config.get('model_type')!r} one. Name a GGUF build of it; their names often end in -GGUF."
        )
    print(f"espy: preparing {name}. This happens once.", file=sys.stderr)
    for file in _TOKENIZER:
        if file in files:
            source.fetch(file)
    paths = [source.fetch(file) for file in weights]
    partial = target.with_suffix(".partial")
    try:
        granite.convert(config, config_path.parent, paths, partial)
    except (ValueError, LookupError) as error:
        raise ValueError(
            f"A file in {config_path.parent} is damaged or of another kind: {error!r}"
        ) from error
    with partial.open("rb+") as written:
        os.fsync(written.fileno())
    partial.replace(target)
