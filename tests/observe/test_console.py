import io
import logging
import re

import pytest

from espy import ActionTimeoutError, Agent, Paused, ToolCall, ToolStart, stream_completion
from espy.observe import Console
from espy.testing import ScriptedModel
from tests.helpers import echoing, scripted, silent
from tests.observe.runs import book, crossing, tour


class Terminal(io.StringIO):
    def isatty(self):
        return True


def blocks(text):
    """Each printed step, as its heading and its labelled lines."""
    found = []
    for line in text.splitlines():
        if line.startswith(" "):
            label, _, value = line.partition(" | ")
            found[-1][1].append((label.strip(), value))
        else:
            found.append((line, []))
    return found


async def test_each_step_shows_its_breadcrumb_input_output_duration_and_usage():
    await tour(Console(out := io.StringIO()))
    ended = [block for block in blocks(out.getvalue()) if not block[0].startswith("start")]
    heading, fields = ended[0]
    assert re.fullmatch(
        r"done +planner: react #1 > acme:small #2  "
        r"\([\d.]+ m?s, 1,200 tokens in \(1,000 cached\), 80 out, \$0.001600\)",
        heading,
    )
    assert fields[:5] == [
        ("system", "You plan trips."),
        ("user", "Image(<image/gif, 42 bytes>)"),
        ("", "Oslo or Atlantis?"),
        ("reasoning", "Both need a forecast."),
        ("calls", 'weather {"city": "Oslo"}'),
    ]
    tools = {re.sub(r" +.*> |  \(.*", " ", heading).strip(): fields for heading, fields in ended[1:4]}
    assert tools["done weather #3"][-1] == ("result", '{"city": "Oslo", "celsius": 21}')
    assert tools["failed weather #4"][-1] == ("error", "LookupError: no such city")
    assert "Too dear." in tools["failed book #5"][-1][1]
    assert ended[-2][1] == [("items", '["tent", "map"]')]


async def test_interleaved_forks_each_keep_their_own_breadcrumb():
    await crossing(Console(out := io.StringIO()))
    printed = blocks(out.getvalue())
    forks = {
        fields[0][1]: heading.removeprefix("start").strip()
        for heading, fields in printed
        if re.fullmatch(r"start +trunk #1 > branch #\d+", heading)
    }
    answers = [(heading, dict(fields)) for heading, fields in printed if "reply" in dict(fields)]
    assert [fields["reply"] for _, fields in answers] == ["answer c", "answer b", "answer a"]
    for heading, fields in answers:
        name = fields["reply"][-1]
        assert f"{forks[name]} > react #" in heading
        assert fields["tool"] == f"saw {name}"
    assert len(set(forks.values())) == 3


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("[bold red]x[/bold red] [/nothing] :smile:", "[bold red]x[/bold red] [/nothing] :smile:"),
        ("[link=file:///x]here[/link]", "[link=file:///x]here[/link]"),
        ("\x1b[2J\x1b]0;title\x07", r"\x1b[2J\x1b]0;title\x07"),
        ("a\rb\x08c\x9b31m", r"a\rb\x08c\x9b31m"),
        ("\u202egnp.exe \ud800", r"\u202egnp.exe \ud800"),
    ],
    ids=["markup", "link", "escapes", "controls", "reordering"],
)
async def test_text_is_never_markup_or_a_terminal_escape(text, shown, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    model = ScriptedModel([ToolCall("c1", text, {}), text], name=text)
    agent = Agent(text, model, tools=[book], name=text, listeners=[Console(out := Terminal())])
    await agent.ask(text)
    await agent.note(text, **{text: text})

    plain = re.sub(r"\x1b\[[\d;]+m", "", out.getvalue())
    assert plain != out.getvalue()  # Its own colours are on.
    assert plain.replace("\n", "").isprintable()
    for place in (
        f"prompt | {shown}\n",
        f"reply | {shown}\n",
        f"{shown}: react #1 > {shown} #3",
        f"({shown})",
    ):
        assert place in plain


async def test_text_cannot_pass_for_a_step():
    await scripted("ok\ndone    pay #9", listeners=[Console(out := io.StringIO())]).ask("Hi")
    assert [heading.split()[0] for heading, _ in blocks(out.getvalue())] == ["start", "start", "done", "done"]


@pytest.mark.parametrize(("limit", "shown"), [(5, "xxxxx... (995 more characters)"), (None, "x" * 1000)])
async def test_long_text_is_cut_at_the_limit(limit, shown):
    await scripted("x" * 1000, listeners=[Console(out := io.StringIO(), limit=limit)]).ask("Hi")
    assert blocks(out.getvalue())[-1][1] == [("result", shown)]


async def test_a_pause_a_timeout_and_a_stream_are_shown_to_their_ends():
    console = Console(out := io.StringIO())
    pausing = scripted(ToolCall("c1", "book", {"city": "Oslo"}), tools=[book], listeners=[console])
    pausing.on(ToolStart, ToolStart.pause)
    with pytest.raises(Paused):
        await pausing.ask("Go")
    with pytest.raises(ActionTimeoutError):
        await silent(listeners=[console]).ask("Hi", timeout=0.2)
    async for _ in await echoing(listeners=[console]).do_action(stream_completion, prompt="a b"):
        pass
    printed = blocks(out.getvalue())
    endings = [verb for heading, _ in printed if (verb := heading.split()[0]) != "start"]
    assert endings == ["done", "paused", "paused", "stopped", "failed", "done", "done"]
    assert printed[-1][1] == [("result", "re a b")]


async def test_verbose_prints_on_stderr_and_a_sub_agent_once(capsys):
    helper = echoing(name="helper", verbose=True)

    async def delegate(agent):
        return await helper.ask("Hi")

    await echoing(verbose=True).do_action(delegate)
    out, err = capsys.readouterr()
    assert out == ""
    assert err.count("reply | re Hi") == 1
    assert re.search(r"delegate #\d+ > helper: io_completion #\d+ > scripted", err)


@pytest.mark.parametrize(("value", "prints"), [("1", True), ("0", False), ("", False)])
async def test_espy_verbose_switches_it_on(value, prints, monkeypatch, capsys):
    monkeypatch.setenv("ESPY_VERBOSE", value)
    await echoing().ask("Hi")
    assert ("reply | re Hi" in capsys.readouterr().err) is prints


async def test_a_narrow_encoding_loses_no_step():
    out = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    await echoing(listeners=[Console(out)]).ask("café")
    assert rb"reply | re caf\xe9" in out.buffer.getvalue()


async def test_a_closed_pipe_is_logged_once_and_the_run_goes_on(caplog):
    class Broken(io.StringIO):
        def write(self, text):
            raise BrokenPipeError

    with caplog.at_level(logging.WARNING, "espy"):
        assert await echoing(listeners=[Console(Broken())]).ask("Hi") == "re Hi"
    assert caplog.messages == ["Console is missing events, and the run goes on: BrokenPipeError()"]


def test_a_wrong_argument_is_named():
    with pytest.raises(TypeError, match="For a path, use Trace"):
        Console("run.log")
    with pytest.raises(ValueError, match="limit"):
        Console(limit=0)
