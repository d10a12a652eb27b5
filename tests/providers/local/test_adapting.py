import pytest

from espy import Image, Message, Request, Schema
from espy.errors import ProviderError
from espy.providers.local import adapt

WEATHER, CLOCK = (Schema(name, "", {"type": "object"}) for name in ("weather", "clock"))
CITY = Schema("City", "A town.", {"type": "object", "properties": {"größe": {"type": "integer"}}})
HELLO = (Message("user", "Hello"),)


def test_a_plain_request_only_gains_a_length_limit():
    request = Request(system="Be terse.", messages=HELLO)
    assert adapt(request) == Request(system="Be terse.", messages=HELLO, hints={"max_tokens": 1024})


def test_the_callers_hints_and_params_are_kept():
    hints = {"max_tokens": 5, "temperature": 1}
    sent = adapt(Request(tools=(CLOCK,), hints=hints, params={"top_p": 0.5}))
    assert (sent.hints, sent.params) == (hints, {"top_p": 0.5})


def test_a_named_tool_is_the_only_one_offered_and_is_asked_for():
    sent = adapt(Request(messages=HELLO, tools=(WEATHER, CLOCK), tool_choice="clock"))
    assert (sent.tools, sent.tool_choice) == ((CLOCK,), "required")
    assert sent.messages == (Message("user", "Hello\n\nCall the clock tool now."),)


def test_a_required_call_is_asked_for_after_a_reply_too():
    messages = (*HELLO, Message("assistant", "Hi"))
    sent = adapt(Request(messages=messages, tools=(WEATHER, CLOCK), tool_choice="required"))
    assert sent.tools == (WEATHER, CLOCK)
    assert sent.messages == (*messages, Message("user", "Call one of the tools now."))


def test_tools_that_may_not_be_called_are_not_shown():
    sent = adapt(Request(tools=(WEATHER,), tool_choice="none", output=CITY))
    assert (sent.tools, sent.tool_choice, sent.output) == ((), None, CITY)


def test_the_model_sees_the_schema_of_its_answer():
    sent = adapt(Request(system="Be terse.", output=CITY))
    assert sent.system.startswith("Be terse.\n\n")
    assert "A town." in sent.system
    assert '"größe"' in sent.system
    assert sent.output is CITY


def test_a_schema_does_not_keep_the_model_from_its_tools():
    sent = adapt(Request(tools=(WEATHER,), output=CITY))
    assert sent.output is None
    assert '"größe"' in sent.system


def test_an_image_is_refused():
    message = Message("user", ["What is this?", Image.from_url("https://example.com/cat.png")])
    with pytest.raises(ProviderError, match="text only") as caught:
        adapt(Request(messages=(message, *HELLO)))
    assert not caught.value.retryable
