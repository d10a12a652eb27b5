"""Refuses a request, before it is sent, if it holds a file or a tool that its provider cannot take."""

from __future__ import annotations

from espy._values.parts import PDF, File
from espy._values.request import Request
from espy._values.usage import REFUSED
from espy.errors import ProviderError
from espy.providers.wires.quirks import Quirks


def check_abilities(model: str, quirks: Quirks, request: Request) -> None:
    """Raise a `ProviderError` that names the file or the tool. An agent then tries its fallback."""
    for tool in request.provider_tools:
        if tool.name not in quirks.provider_tools:
            reason = f"cannot run {tool.name}. Leave out that ProviderTool, or use a provider that has it."
            raise _refusal(model, reason, "unsupported_tool")
    files = [
        file
        for message in request.messages
        if type(message.content) is not str and message.role in ("user", "tool")
        for file in message.files
    ]
    for file in files:
        problem = _problem_with(file, quirks)
        if problem:
            raise _refusal(model, f"cannot take {file.name}: {problem}", "unsupported_file")
    total = sum(map(_size, files))
    if total > quirks.most_file_bytes:
        largest = max(files, key=_size)
        reason = (
            f"cannot take {largest.name} ({_size(largest):,} bytes): the files of one request may have "
            f"{quirks.most_file_bytes:,} bytes in all, and these have {total:,}. Send a part of it."
        )
        raise _refusal(model, reason, "file_too_large")


def _problem_with(file: File, quirks: Quirks) -> str | None:
    if file.is_text:  # It can go as words on any wire.
        return None
    if not file.media_type.startswith(quirks.file_types):
        kinds = "PDFs and text files" if PDF in quirks.file_types else "only text files"
        return f"it takes {kinds}, and this is {file.media_type}{' at a URL' if file.url else ''}."
    if file.url and not quirks.fetches_files:
        return "it does not fetch a file from a URL. Download the file, and give its path."
    return None


def _size(file: File) -> int:
    return len(file.data or b"")


def _refusal(model: str, reason: str, code: str) -> ProviderError:
    error = ProviderError(f"{model} {reason}", code=code, retryable=False, usage=REFUSED)
    error.model = model
    return error
