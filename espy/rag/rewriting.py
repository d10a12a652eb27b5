"""Having a model turn a follow-up into a question that can be searched by itself."""

from __future__ import annotations

from collections.abc import Sequence

from espy import Agent, Message, Model

_INSTRUCTIONS = (
    "You write search queries. Rewrite the user's last message as one whole question that can be understood "
    "without the conversation. Keep its language, names and numbers. If it is whole already, repeat it. "
    "Do not answer it. Reply with the question only."
)
_MESSAGES = 6  # How many of the latest messages the model reads.
_LONGEST_MESSAGE = 1000


async def whole_question(model: Model, earlier: Sequence[Message], prompt: str) -> str:
    """The prompt, made whole from the messages before it. With none, or no usable reply, it stays."""
    said = [message for message in earlier if message.role in ("user", "assistant") and message.text.strip()]
    if not said:
        return prompt
    transcript = "\n\n".join(f"{each.role}: {_shortened(each.text)}" for each in said[-_MESSAGES:])
    # A new agent has none of the conversation's listeners. Listeners passed to the whole call still hear
    # it, so the message is transient, which tells them that it is not a prompt.
    rewriter = Agent(_INSTRUCTIONS, model, name="rewriter")
    rewriter.messages.push(
        f"<conversation>\n{transcript}\n</conversation>\n\nLast message: {_shortened(prompt)}\n\n"
        "Rewrite the last message as a whole question.",
        transient=True,
    )
    reply = await rewriter.complete()
    return prompt if reply.finish_reason == "length" else reply.text.strip() or prompt


def _shortened(text: str) -> str:
    half = _LONGEST_MESSAGE // 2
    return text if len(text) <= _LONGEST_MESSAGE else f"{text[:half]} [...] {text[-half:]}"
