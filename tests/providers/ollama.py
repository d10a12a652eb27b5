"""Ollama's own API, for the loopback server. tests/providers/test_real_ollama.py has the real one."""

import json

CONTEXT = 32768
SHOWN = {
    "capabilities": ["completion", "tools", "vision"],
    "model_info": {"general.architecture": "test", "test.context_length": CONTEXT},
}


def render(text, pieces, calls, finish, usage, reasoning, number):
    """A whole reply, and the lines of the same reply as a stream."""
    made = [{"id": id, "function": {"name": name, "arguments": _parsed(args)}} for id, name, args in calls]
    end = {"done": True, "done_reason": "length" if finish == "length" else "stop"}
    if usage:
        end |= {"prompt_eval_count": usage[0], "eval_count": usage[1]}
    message = {"role": "assistant", "content": text, "thinking": reasoning, "tool_calls": made}
    lines = [_line({"thinking": reasoning})] if reasoning else []
    lines += [_line({"content": piece}) if isinstance(piece, str) else piece for piece in pieces]
    lines += [_line({"tool_calls": [call]}) for call in made]
    return {"message": message, **end}, [*lines, _line({}, **end)]


def _parsed(args):
    try:
        return json.loads(args)
    except ValueError:
        return args


def _line(fields, **end):
    message = {"role": "assistant", "content": "", **fields}
    return json.dumps({"message": message, "done": False, **end}).encode() + b"\n"


def problems(body):
    if not body["messages"]:
        yield "with no message, Ollama only loads the model"
    if body.get("truncate") is not False or body.get("shift") is not False:
        yield "Ollama may cut this conversation in silence"
    if "stream" not in body:
        yield "Ollama streams unless it is told not to"
    for message in body["messages"]:
        if not isinstance(message["content"], str):
            yield "content must be a string"
        if not all(isinstance(call["function"]["arguments"], dict) for call in message.get("tool_calls", ())):
            yield "arguments must be an object"
