"""Reads the body of an AG-UI run, and holds it against its thread. Nothing in it is trusted."""

from __future__ import annotations

import base64
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
from ag_ui import core as protocol
from pydantic import ValidationError

from espy import File, Image, Message
from espy.serve._json import Json, parse_body
from espy.serve._refusals import Refusal
from espy.serve._thread import Thread, receipt_of

LONGEST_MESSAGE_ID = 200


@attrs.frozen
class Decision:
    approved: bool
    reason: str = ""


@attrs.frozen(kw_only=True)
class RunRequest:
    """A request that is well formed.

    Attributes:
        known: The ids of the messages that the client has.
        prompt: The last user message, if there is one that may be new.
        decisions: The answers to interrupts, by the interrupts' ids.
    """

    thread_id: str
    run_id: str
    known: Sequence[str]
    prompt: Message | None
    prompt_id: str
    decisions: Mapping[str, Decision]

    def new_prompt(self, thread: Thread, shown: Sequence[Json]) -> Message | None:
        """The prompt, unless the thread has it. A client sends all of its messages again with each run."""
        if self.prompt is None or thread.has_receipt(self.receipt()):
            return None
        said = {each["id"]: each["content"] for each in shown if each["role"] == "user"}
        if self.decisions:
            is_old = self.prompt_id in said or [self.prompt.text] == list(said.values())[-1:]
        else:
            is_old = said.get(self.prompt_id) == self.prompt.text
        if is_old:
            return None
        if not (self.prompt.text.strip() or self.prompt.images or self.prompt.files):
            raise Refusal(400, "The message is empty.", param="messages")
        return self.prompt

    def receipt(self) -> str:
        return receipt_of(self.prompt_id, "" if self.prompt is None else self.prompt.text)

    def id_among(self, shown: Sequence[Json]) -> str:
        """The id that the client gave its prompt, or a new one if that is taken."""
        is_taken = any(each["id"] == self.prompt_id for each in shown)
        is_usable = 0 < len(self.prompt_id) <= LONGEST_MESSAGE_ID and self.prompt_id.isprintable()
        return self.prompt_id if is_usable and not is_taken else secrets.token_hex(12)


def read_run(raw: bytes) -> RunRequest:
    """The request, or a `Refusal` that names the field which is wrong."""
    try:
        body = protocol.RunAgentInput.model_validate(parse_body(raw))
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))[:200]
        raise Refusal(400, f"{field or 'The body'} is wrong: {problem['msg']:.200}.", param=field) from None
    decisions = {entry.interrupt_id: _decision(entry) for entry in body.resume or ()}
    if len(decisions) < len(body.resume or ()):
        raise Refusal(400, "resume answers one interrupt twice.", param="resume")
    # Beside a decision, only a message that follows all the others can be new.
    candidates = body.messages[-1:] if decisions else body.messages
    last = next((each for each in reversed(candidates) if isinstance(each, protocol.UserMessage)), None)
    if last is None and not decisions:
        raise Refusal(400, "A run needs a user message in messages, or a resume.", param="messages")
    return RunRequest(
        thread_id=body.thread_id,
        run_id=body.run_id,
        known=[message.id for message in body.messages],
        prompt=None if last is None else _prompt(last),
        prompt_id="" if last is None else last.id,
        decisions=decisions,
    )


def _decision(entry: protocol.ResumeEntry) -> Decision:
    if entry.status == "cancelled":
        return Decision(approved=False)
    payload = entry.payload if isinstance(entry.payload, dict) else {}
    approved = payload.get("approved")
    reason = payload.get("reason") or ""
    # Any other field, such as changed arguments, would be dropped while the call ran as it was.
    if not (
        isinstance(approved, bool) and isinstance(reason, str) and payload.keys() <= {"approved", "reason"}
    ):
        text = 'A payload is {"approved": true}, or {"approved": false, "reason": "..."}.'
        raise Refusal(400, text, param="resume")
    return Decision(approved, reason)


def _prompt(message: protocol.UserMessage) -> Message:
    content = message.content
    return Message("user", content if isinstance(content, str) else list(map(_part, content)))


def _part(part: Any) -> str | Image | File:
    if isinstance(part, protocol.TextPart):
        return part.text
    is_known = isinstance(part, protocol.ImagePart | protocol.DocumentPart)
    if not (is_known and isinstance(part.source, protocol.DataSource)):
        text = "A message holds text, and images or documents as data. This server opens no address or path."
        raise Refusal(400, text, param="messages")
    try:
        data = base64.b64decode(part.source.value, validate=True)
        return Image.from_bytes(data) if isinstance(part, protocol.ImagePart) else File(data)
    except ValueError:
        text = "An attachment must be base64 of a PNG, JPEG, GIF or WebP image, a PDF or UTF-8 text."
        raise Refusal(400, text, param="messages") from None
