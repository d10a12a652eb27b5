"""One reply, as each wire sends it."""

import json

import attrs

from tests.providers import gemini, ollama


@attrs.define
class Reply:
    """What the model says.

    Attributes:
        text: Text, which streams word by word; or a list of pieces, among which may stand parts of a `Raw`.
        tool_calls: `ToolCall`s or `(name, args[, id])`. A str for `args` is sent as it is.
        finish_reason: `"stop"`, `"length"`, `"tool_calls"` or `"refusal"`.
        usage: `(input, output[, cached])` tokens, or `None` to report none.
        reasoning: Thinking, signed where the wire signs it.
        delay: Seconds before the response begins.
    """

    text: str | list = ""
    tool_calls: list | tuple = ()
    finish_reason: str | None = None
    usage: tuple | None = (10, 5)
    reasoning: str | None = None
    delay: float = 0


def sse(event):
    if isinstance(event, str):
        return f"data: {event}\n\n".encode()
    name = f"event: {event['type']}\n" if isinstance(event.get("type"), str) else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()


def render(reply, wire, stream, number=1):
    """The parts of the response's body."""
    pieces = reply.text
    if isinstance(pieces, str):
        first, *words = pieces.split(" ")
        pieces = [piece for piece in (first, *(f" {word}" for word in words)) if piece]
    calls = []
    for index, call in enumerate(reply.tool_calls):
        name, args, *id = call if isinstance(call, tuple) else (call.name, call.args, call.id)
        calls.append(
            (
                id[0] if id else f"call_{number}_{index}",
                name,
                args if isinstance(args, str) else json.dumps(args),
            )
        )
    text = "".join(piece for piece in pieces if isinstance(piece, str))
    finish = reply.finish_reason or ("tool_calls" if calls else "stop")
    usage = reply.usage and (*reply.usage, 0)[:3]
    wires = {"chat": _chat, "responses": _responses, "anthropic": _anthropic, "gemini": gemini.render}
    wires["ollama"] = ollama.render
    whole, events = wires[wire](text, pieces, calls, finish, usage, reply.reasoning, number)
    if not stream:
        return [*(piece for piece in pieces if not isinstance(piece, str)), json.dumps(whole).encode()]
    return [sse(event) if isinstance(event, dict | str) else event for event in events]


def _each(pieces, event):
    return [event(piece) if isinstance(piece, str) else piece for piece in pieces]


def _halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def delta(fields, finish_reason=None):
    """A chunk of Chat Completions."""
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish_reason}]}


def _chat(text, pieces, calls, finish, usage, reasoning, number):
    finish = "content_filter" if finish == "refusal" else finish
    counts = usage and {
        "prompt_tokens": usage[0],
        "completion_tokens": usage[1],
        "prompt_tokens_details": {"cached_tokens": usage[2]},
    }
    thought = {"reasoning_content": reasoning} if reasoning else {}
    message = {"role": "assistant", "content": text or None, **thought}
    events = [
        delta({"role": "assistant", "content": "", **thought}),
        *_each(pieces, lambda p: delta({"content": p})),
    ]
    for index, (id, name, args) in enumerate(calls):
        call = {"id": id, "type": "function", "function": {"name": name, "arguments": args}}
        message.setdefault("tool_calls", []).append(call)
        events.append(delta({"tool_calls": [{**call, "index": index, "function": {"name": name}}]}))
        events += [
            delta({"tool_calls": [{"index": index, "function": {"arguments": a}}]}) for a in _halves(args)
        ]
    events += [delta({}, finish), {"choices": [], "usage": counts}, "[DONE]"]
    return {"choices": [{"index": 0, "message": message, "finish_reason": finish}], "usage": counts}, events


def _responses(text, pieces, calls, finish, usage, reasoning, number):
    items = []
    if reasoning:
        summary = [{"type": "summary_text", "text": reasoning}]
        items.append(
            {"type": "reasoning", "id": f"rs_{number}", "summary": summary, "encrypted_content": "sealed"}
        )
    if pieces:
        content = [{"type": "output_text", "text": text, "annotations": []}]
        items.append({"type": "message", "id": f"msg_{number}", "role": "assistant", "content": content})
    items += [
        {
            "type": "function_call",
            "id": f"fc_{number}_{index}",
            "call_id": id,
            "name": name,
            "arguments": args,
        }
        for index, (id, name, args) in enumerate(calls)
    ]
    reason = {"length": "max_output_tokens", "refusal": "content_filter"}.get(finish)
    whole = {
        "status": "incomplete" if reason else "completed",
        "incomplete_details": reason and {"reason": reason},
        "error": None,
        "output": items,
        "usage": usage
        and {
            "input_tokens": usage[0],
            "output_tokens": usage[1],
            "input_tokens_details": {"cached_tokens": usage[2]},
        },
    }
    events = [{"type": "response.created", "response": {"status": "in_progress", "output": []}}]
    for item in items:
        begun = {key: item[key] for key in ("type", "id", "call_id", "name") if key in item}
        events.append({"type": "response.output_item.added", "item": begun})
        if item["type"] != "message":
            kind = "function_call_arguments" if "arguments" in item else "reasoning_summary_text"
            events += [
                {"type": f"response.{kind}.delta", "item_id": item["id"], "delta": half}
                for half in _halves(item.get("arguments", reasoning))
            ]
        else:
            events += _each(pieces, lambda piece: {"type": "response.output_text.delta", "delta": piece})
        events.append({"type": "response.output_item.done", "item": item})
    return whole, [*events, {"type": f"response.{whole['status']}", "response": whole}]


def _anthropic(text, pieces, calls, finish, usage, reasoning, number):
    blocks = []  # Each is the whole block, its start and its deltas.
    if reasoning:
        block = {"type": "thinking", "thinking": reasoning, "signature": f"signature_{number}"}
        deltas = [{"type": f"{key}_delta", key: block[key]} for key in ("thinking", "signature")]
        blocks.append((block, {**block, "thinking": "", "signature": ""}, deltas))
    if pieces:
        deltas = _each(pieces, lambda piece: {"type": "text_delta", "text": piece})
        blocks.append(({"type": "text", "text": text}, {"type": "text", "text": ""}, deltas))
    for id, name, args in calls:
        start = {"type": "tool_use", "id": id, "name": name, "input": {}}
        try:
            parsed = json.loads(args)
        except ValueError:
            parsed = args
        deltas = [{"type": "input_json_delta", "partial_json": half} for half in _halves(args)]
        blocks.append(({**start, "input": parsed}, start, deltas))
    stop = {
        "stop_reason": {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}.get(
            finish, finish
        )
    }
    counts = usage and {
        "input_tokens": usage[0] - usage[2],
        "cache_read_input_tokens": usage[2],
        "output_tokens": 1,
    }
    final = usage and {"output_tokens": usage[1]}
    events = [{"type": "message_start", "message": {"role": "assistant", "content": [], "usage": counts}}]
    for index, (_, start, deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        events += [
            {"type": "content_block_delta", "index": index, "delta": each} if isinstance(each, dict) else each
            for each in deltas
        ]
        events.append({"type": "content_block_stop", "index": index})
    events += [{"type": "message_delta", "delta": stop, "usage": final}, {"type": "message_stop"}]
    whole = {
        "type": "message",
        "content": [block for block, *_ in blocks],
        **stop,
        "usage": usage and counts | final,
    }
    return whole, events
