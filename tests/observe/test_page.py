"""The page, in headless Chromium. Every test also checks that it asks for nothing and logs no error."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import anyio
import pytest

from espy import Agent, Budget, BudgetError, Image, Message, Price, ToolCall, Usage, journal
from espy.flows import SelfConsistency, TreeOfThought, fan_out
from espy.observe import Trace, write_page
from espy.testing import ScriptedModel
from tests.browser import browser, in_browser, playwright  # noqa: F401  `browser` is a fixture.
from tests.helpers import echoing
from tests.observe import flowing
from tests.observe.runs import SAMPLE, crossing

expect = playwright.expect
pytestmark = in_browser
ATTACK = "</script><img src=x onerror=\"document.title='run'\"><!--<script> $style ${data}"
SELECTED = ".row[aria-selected=true]"


@pytest.fixture(scope="module")
def tab(browser):  # noqa: F811
    """One tab for all the tests. A new one starts a process, which takes longer than most of them."""
    return browser.new_page(offline=True)


@pytest.fixture
def show(tab, tmp_path):
    """Open the page of a trace file, or of what `await run(trace)` does."""
    seen = SimpleNamespace(requests=[], errors=[])
    html = tmp_path / "page.html"
    tab.set_viewport_size({"width": 1440, "height": 1000})
    tab.emulate_media(color_scheme="light")
    listeners = {
        "request": lambda request: seen.requests.append(request.url),
        "pageerror": lambda error: seen.errors.append(error),
        "console": lambda message: message.type == "error" and seen.errors.append(message.text),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)

    def show(source=SAMPLE):
        if callable(source):
            run, source = source, tmp_path / "run.jsonl"
            with Trace(source) as trace, ThreadPoolExecutor() as pool:  # This thread runs playwright's loop.
                pool.submit(anyio.run, run, trace).result()
        write_page(source, html)
        tab.goto(html.as_uri())
        return tab

    yield show
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert seen.errors == []
    assert [url for url in seen.requests if not url.startswith("data:")] == [html.as_uri()]


def facts(tab, selector):
    pairs = "rows => rows.map(row => [...row.children].map(cell => cell.textContent))"
    return dict(tab.locator(f"{selector} > div").evaluate_all(pairs))


def outline(tab):
    return tab.locator(".row").evaluate_all(
        "rows => rows.map(row => [+row.ariaLevel, row.querySelector('b').textContent])"
    )


def choose(tab, text):
    tab.locator(".row", has_text=text).first.click()


def press(tab, *keys):
    for key in keys:
        tab.keyboard.press(key)


def test_the_run_is_a_tree_with_totals(show):
    tab = show()
    assert outline(tab)[:8] == [
        [1, "react"],
        [2, "acme:small"],
        [2, "weather"],
        [2, "weather"],
        [2, "book"],
        [2, "acme:small"],
        [1, "SelfConsistency"],
        [2, "io_completion"],
    ]
    totals = facts(tab, "#totals")
    assert (totals["Model calls"], totals["Tool calls"], totals["Failed calls"]) == ("7", "2", "1")
    assert totals["Refused"] == "1"
    assert (totals["Tokens"], totals["Cost"]) == ("10,949", "$0.0113")
    assert tab.title() == "trace-v1.jsonl · espy"


def test_the_timeline_shows_what_overlapped_and_zooms(show, path):
    def line(kind, name, start, length, parent=""):
        return (
            f'{{"type":"{kind}","id":"{name}","name":"{name}","time":{start}{parent}}}\n'
            f'{{"type":"end","id":"{name}","time":{start + length},"duration":{length}}}\n'
        )

    def bars():
        places = "bars => bars.map(bar => [bar.style.left, bar.style.width].map(parseFloat).map(Math.round))"
        return tab.locator(".lane i").evaluate_all(places)

    inside, second = ',"parent":"all"', 10**6
    path.write_text(
        '{"format":"espy-trace","version":1}\n'
        + line("action", "all", 0, 8 * second)
        + line("tool", "long", 0, 4 * second, inside)
        + line("tool", "short", 2 * second, second, inside)
        + line("action", "next-day", 86_400 * second, 2 * second)
    )
    tab = show(path)
    assert bars() == [[0, 80], [0, 40], [20, 10], [80, 20]]
    press(tab, "j", "z")
    assert bars() == [[0, 100], [0, 100], [50, 25]]


def test_a_call_shows_its_messages_tools_usage_and_cost(show):
    tab = show()
    choose(tab, "acme:small")
    measures = facts(tab, ".measures")
    assert measures["Tokens in"] == "1,200" + "1,000 cached"
    assert measures["Tokens out"] == "80" + "30 reasoning"
    assert measures["Cost"] == "$0.0016"
    expect(tab.locator(".message .text")).to_contain_text(
        ["You plan trips.", "Oslo or Atlantis?", "Both need a forecast.", '"city": "Oslo"']
    )
    expect(tab.locator(".message img")).to_have_js_property("naturalWidth", 1)
    expect(tab.locator(".schema summary b")).to_have_text(["weather", "book"])
    expect(tab.locator("#details")).to_contain_text("as edited by a listener")
    assert facts(tab, ".fields") == {"temperature": "0.5"}

    press(tab, "j")
    expect(tab.locator(".box")).to_contain_text(['"city": "Oslo"', '"celsius": 21'])
    press(tab, "j")
    expect(tab.locator(".failure")).to_have_text("LookupError" + "no such city")


def test_each_fork_shows_its_own_conversation(show):
    tab = show(crossing)
    for name in "abc":
        tab.locator(".row:has(.dot.model)", has_text=f"answer {name}").click()
        expect(tab.locator(".message .text")).to_contain_text([name, name, f"saw {name}", f"answer {name}"])


def test_a_long_history_is_there_in_full(show):
    async def chat(trace):
        agent = echoing(listeners=[trace])
        for turn in range(30):
            await agent.ask(f"q{turn}")
            if turn == 20:
                del agent.messages[4:10]
        expected.extend(message.text for message in agent.messages)

    expected = []
    tab = show(chat)
    press(tab, "End")
    tab.get_by_role("button", name="Show earlier messages").click()
    expect(tab.locator(".message .text")).to_have_text(expected)


def test_a_vote_shows_its_counts(show):
    tab = show()
    choose(tab, "SelfConsistency")
    expect(tab.locator(".vote .answer")).to_have_text(["42", "41", "7"])
    expect(tab.locator(".vote b")).to_have_text(["3", "1", "1"])
    expect(tab.locator(".vote .winner .share")).to_have_text("60%")
    most, less, _ = (bar.bounding_box()["width"] for bar in tab.locator(".track i").all())
    assert most == pytest.approx(3 * less, abs=1)


def test_a_search_shows_its_scores_pruned_branches_and_best_path(show):
    tab = show()
    choose(tab, "TreeOfThought")
    expect(tab.locator(".node.leading")).to_have_text(["camp", "east0.6", "east>cave0.95"])
    expect(tab.locator(".node.pruned")).to_have_text(["north>hill0.3", "north>lake0.1", "south0.2"])
    expect(tab.locator(".path .text")).to_have_text(["camp", "east", "east>cave"])
    assert tab.locator(".node > span").evaluate_all("all => all.every(s => s.scrollWidth <= s.clientWidth)")
    boxes = [node.bounding_box() for node in tab.locator(".node").all()]
    for one in boxes:
        assert [
            box for box in boxes if box["x"] == one["x"] and abs(box["y"] - one["y"]) < one["height"]
        ] == [one]

    tab.locator(".node", has_text="lake").click()
    expect(tab.locator(".chosen > h4")).to_have_text("Path to this pruned node")
    expect(tab.locator(".path .text")).to_have_text(["camp", "north", "north>lake"])


def test_a_large_search_folds_its_weakest_ends(show):
    async def search(trace):
        flow = TreeOfThought(lambda _, state: range(1, 151), lambda _, state: state, breadth=1, depth=1)
        await echoing(listeners=[trace]).do_action(flow, 0)

    tab = show(search)
    expect(tab.locator(".node > span")).to_have_text(["0", "148", "149", "150"])
    tab.get_by_role("button", name="147 more").click()
    expect(tab.locator(".node")).to_have_count(151)


def in_view(tab, locator, pane="#details"):
    """Whether the middle of the element is on the screen, inside the pane and under nothing else."""
    test = """(node, pane) => {
        const { x, y, width, height } = node.getClientRects()[0];
        const top = document.elementFromPoint(x + width / 2, y + height / 2);
        return node.contains(top) && Boolean(top.closest(pane));
    }"""
    return locator.evaluate(test, pane)


def test_a_node_shows_the_calls_that_proposed_and_scored_it(show):
    tab = show(flowing.search)
    tab.get_by_title("('go', 1, 2)").click()
    expect(tab.locator(".calls .message .text")).to_have_text(
        [
            "How good is ('go', 1, 2)?",
            "On: How good is ('go', 1, 2)?",
            "What can follow ('go', 1)?",
            "On: What can follow ('go', 1)?",
        ]
    )
    assert in_view(tab, tab.locator(".node[aria-current]"))
    expect(tab.locator(".node b")).to_contain_text(["", "-∞", "15,001", "-∞", "15,002", "15,003"])
    assert tab.locator(".node b").evaluate_all("all => all.every(b => b.scrollWidth <= b.clientWidth)")
    tab.get_by_role("button", name="evaluate").click()
    expect(tab.locator(SELECTED)).to_contain_text("15,003")


@pytest.mark.parametrize(("goal", "title"), [(("go", 2, 1), "Winning path"), (None, "Best path found")])
def test_only_a_solved_search_has_a_winner(show, goal, title):
    tab = show(partial(flowing.search, solved=lambda state: state == goal))
    expect(tab.locator(".chosen > h4")).to_have_text(title)
    expect(tab.locator(".node.winning")).to_have_count(3 if goal else 0)


def test_a_state_that_prints_in_its_own_way_keeps_its_steps(show):
    @dataclasses.dataclass(frozen=True)
    class Room:
        number: int

        def __str__(self):
            return f"Door {self.number}"

    async def run(trace):
        flow = TreeOfThought(lambda *_: [Room(1)], lambda *_: 1, finished=lambda room: room.number == 1)
        await echoing(listeners=[trace]).do_action(flow, Room(0))

    tab = show(run)
    expect(tab.locator(".node.finished span")).to_have_text("Door 1")
    expect(tab.locator(".calls .link")).to_have_text(["evaluate", "propose"])


def test_the_page_scrolls_to_the_best_node_to_a_choice_and_to_a_match(show):
    tab = show(flowing.large_search)
    best = tab.locator(".node.best")
    assert in_view(tab, best)
    tab.set_viewport_size({"width": 400, "height": 700})
    choose(tab, "TreeOfThought")
    assert in_view(tab, best)
    best.click()
    assert in_view(tab, best) and in_view(tab, tab.locator(".path li").first)

    tab.fill("#search", "('go', 1, 1)")  # A weak end, which was folded away.
    assert tab.get_by_title("('go', 1, 1)").get_attribute("aria-current")
    assert in_view(tab, tab.locator(".node[aria-current]"))


def test_a_typed_vote_shows_each_answer_and_what_became_of_it(show):
    tab = show(flowing.typed_vote)
    expect(tab.locator(".row.sample .preview")).to_have_text(["7", "42", "-1", "42", "0"])
    for place in (".row.sample", ".ballots"):
        expect(tab.locator(f"{place} .badge")).to_have_text(["adopted", "left out", "abstained"])
    expect(tab.locator(".why")).to_contain_text("A count is never negative.")
    tab.get_by_role("button", name="#3").click()
    expect(tab.locator(SELECTED)).to_contain_text("-1")


def test_long_answers_are_shown_where_they_differ(show):
    tab = show(flowing.long_vote)
    expect(tab.locator(".vote .answer")).to_have_text(["…answer is 42", "…answer is 41"])


def test_best_of_n_shows_its_scores(show):
    tab = show(flowing.best_of)
    expect(tab.locator(".samples b")).to_have_text(["1,231", "1,234", "1,226", "-∞", ""])
    expect(tab.locator(".samples .winner .answer")).to_have_text("Rest, assured")
    expect(tab.locator(".samples .badge")).to_have_text(["adopted", "failed"])


def test_refine_shows_each_try_with_its_feedback(show):
    tab = show(flowing.refine)
    expect(tab.locator(".tries > li > .text")).to_have_text(list(map(flowing.CODE.format, "-*+")))
    expect(tab.locator(".feedback .text")).to_have_text(["add(2, 3) must be 5."] * 2)
    expect(tab.locator("#details h3").first).to_contain_text("passed the check")


def test_a_cascade_shows_each_model_and_why_it_moved_on(show):
    tab = show(flowing.cascade)
    expect(tab.locator(".tries .link")).to_have_text(["acme:tiny", "acme:small", "acme:large"])
    expect(tab.locator(".tries .badge")).to_have_text(["failed", "rejected", "adopted"])


def test_the_header_counts_what_was_paid_for_and_what_the_cache_saved(show, tmp_path):
    usage = Usage(requests=1, input_tokens=1_000_000, cached_tokens=500_000)

    async def run(trace):
        model = ScriptedModel(lambda _: Message("assistant", "ok", usage=usage), price=Price(4, 0, cached=1))

        async def talk(agent, prompts):
            for prompt in prompts:
                await agent.ask(prompt)

        with journal(tmp_path / "journal.jsonl"):
            await Agent(None, model).do_action(talk, ["One"])
        with journal(tmp_path / "journal.jsonl"):
            await Agent(None, model, listeners=[trace]).do_action(talk, ["One", "Two"])
        with pytest.raises(BudgetError):
            await Agent(None, model, listeners=[trace], budget=Budget(requests=0)).ask("Three")

    totals = facts(show(run), "#totals")
    del totals["Time"]
    assert totals == {
        "Model calls": "1",
        "Refused": "1",
        "Replayed": "1",
        "Tokens": "1,000,000",
        "Cost": "$2.50",
        "Cache saved": "$1.50" + "50% of input",
    }


def test_whatever_is_shown_can_be_found_and_is_scrolled_to(show):
    @dataclasses.dataclass
    class Report:
        text: str

    def pack(item: str, path: str, code: str) -> str:
        """Stow a thing."""
        return "packed"

    async def report(agent):
        await agent.ask("Pack.")
        return Report("line\n" * 9000 + "the very end")

    async def run(trace):
        args = {
            "item": "nuts",
            "path": "C:\\Users\\me",
            "code": "if ready:\n    go()\n" + "wait()\n" * 99 + "halt()",
        }
        model = ScriptedModel([ToolCall("call_x7", "pack", args), "Done."])
        await Agent(None, model, tools=[pack], listeners=[trace]).do_action(report)

    tab = show(run)
    for text in ('"item": "nuts"', "call_x7", "C:\\Users\\me", "halt()", "Stow a thing", "the very end"):
        tab.fill("#search", text)
        expect(tab.locator("#details mark").first).to_have_text(text)
        assert in_view(tab, tab.locator("#details mark").first), text
    tab.get_by_role("button", name="Show all").press("Enter")
    expect(tab.locator("#details .text:focus")).to_contain_text("the very end")
    press(tab, "Escape", "Escape")
    tab.locator(".row:has(.dot.tool)").click()
    assert "    if ready:\n        go()\n" in tab.inner_text(".box")


def test_the_fold_button_says_what_it_will_do(show):
    tab = show(flowing.long_vote)
    for label, rows in [("Expand", 7), ("Collapse", 4)]:
        tab.get_by_role("button", name=label).click()
        expect(tab.locator(".row")).to_have_count(rows)
    press(tab, "j", "l")
    expect(tab.locator("#fold")).to_have_text("Collapse")


def test_a_note_shows_its_fields(show):
    tab = show()
    choose(tab, "wrap_up")
    expect(tab.locator("#details h3")).to_have_text("Note: packed")
    expect(tab.locator(".fields")).to_contain_text('"tent"')


def test_searching_keeps_and_marks_the_matches(show):
    tab = show()
    everything = outline(tab)
    press(tab, "/")
    tab.keyboard.insert_text("IS MILD.")  # Typed slowly, its first letter would unfold other steps.
    expect(tab.locator("#found")).to_have_text("2 matches")
    assert outline(tab) == [[1, "react"], [2, "acme:small"]]
    press(tab, "Enter", "n")
    expect(tab.locator("#details h2")).to_contain_text("acme:small")
    expect(tab.locator("#details mark")).to_have_text("is mild.")

    tab.fill("#search", "(.*")
    expect(tab.locator("#rows")).to_have_text("No step matches.")
    press(tab, "Escape")
    assert outline(tab) == everything


def test_problems_keeps_what_failed_was_denied_or_never_ended(show, path):
    path.write_bytes(SAMPLE.read_bytes()[:-10])
    tab = show(path)
    press(tab, "p")
    expect(tab.locator(".row .badge:not(.note)")).to_have_text(["failed", "denied", "never ended"])


def test_the_keyboard_reaches_everything(show):
    tab = show()
    for keys, name in [
        (["End"], "wrap_up"),
        (["Home", "ArrowDown", "j", "j", "j", "k"], "weather"),
        (["ArrowLeft"], "react"),
        (["ArrowLeft", "ArrowDown"], "SelfConsistency"),
        (["ArrowRight", "ArrowRight", "ArrowRight"], "acme:small"),
        (["c"], "SelfConsistency"),
    ]:
        press(tab, *keys)
        expect(tab.locator(f"{SELECTED} b")).to_have_text(name)
        expect(tab.locator("#details h2")).to_contain_text(name)
    assert [level for level, _ in outline(tab)] == [1] * 4

    press(tab, "j", "Enter", "Tab")
    expect(tab.locator("#details :focus")).to_have_count(1)
    press(tab, "Escape")
    expect(tab.locator("#steps")).to_be_focused()
    press(tab, "?")
    expect(tab.locator("#help")).to_be_visible()
    press(tab, "Escape")
    expect(tab.locator("#help")).to_be_hidden()


def test_light_and_dark_follow_the_system_until_switched(show):
    tab = show()
    light, dark = "rgb(255, 255, 255)", "rgb(20, 22, 28)"
    expect(tab.locator("body")).to_have_css("background-color", light)
    tab.emulate_media(color_scheme="dark")
    expect(tab.locator("body")).to_have_css("background-color", dark)
    press(tab, "t")
    expect(tab.locator("body")).to_have_css("background-color", light)
    tab.click("#theme")
    expect(tab.locator("body")).to_have_css("background-color", dark)


def test_a_phone_needs_no_sideways_scrolling(show):
    tab = show()
    tab.set_viewport_size({"width": 390, "height": 800})
    choose(tab, "TreeOfThought")
    assert tab.evaluate("document.documentElement.scrollWidth") == 390


def test_text_stays_text_wherever_it_stands(show):
    def fail(text: str) -> str:
        """Fail."""
        raise ValueError(text)

    async def run(trace):
        calls = [ToolCall(ATTACK, ATTACK, {ATTACK: ATTACK}), ToolCall("c2", "fail", {"text": ATTACK})]
        first = Message("assistant", ATTACK, tool_calls=calls, reasoning=ATTACK, name=ATTACK)
        model = ScriptedModel([first, ATTACK, ATTACK], name=ATTACK)
        agent = Agent(ATTACK, model, tools=[fail], name=ATTACK, listeners=[trace])
        await agent.ask([ATTACK, Image("https://pictures.invalid/a.png"), Image(b"<svg/>", "image/svg+xml")])
        await agent.do_action(SelfConsistency(1, key=str), prompt=ATTACK)
        await agent.do_action(TreeOfThought(lambda *_: [ATTACK], lambda *_: 1, depth=1), "root")
        sample = dict.fromkeys(["answer", "key", "score", "feedback", "model", "error"], ATTACK)
        for name, field in {
            "vote": "ballots",
            "best_of": "samples",
            "refine": "tries",
            "cascade": "steps",
        }.items():
            await agent.note(name, **{field: [sample]}, counts=[[ATTACK, 1]], stopped=ATTACK)
        for name in (ATTACK, "vote", "search", "best_of"):
            await agent.note(name, **{ATTACK: {"constructor": 1}}, counts=[{"1": 1}], nodes=[ATTACK])

    tab = show(run)
    press(tab, "Home", "c", "c")
    rows = tab.locator(".row").count()
    assert rows > 12
    for _ in range(rows):
        assert "</script><img src=x onerror=" in tab.inner_text("#details")
        assert tab.locator("img, script").count() == 2  # The page's own data and code.
        press(tab, "j")
    tab.fill("#search", ATTACK)
    expect(tab.locator("#details mark").first).to_have_text(ATTACK)
    assert tab.title() == "run.jsonl · espy"


def test_a_long_id_keeps_its_digits(show):
    async def run(trace):
        await echoing(listeners=[trace]).note("order", number=12345678901234567891)

    assert facts(show(run), ".fields") == {"number": "12345678901234567891"}


def test_only_the_rows_in_view_are_drawn(show):
    async def everything(agent):
        await fan_out(agent, lambda fork, number: fork.ask(f"item-{number}."), range(500))

    tab = show(lambda trace: echoing(listeners=[trace]).do_action(everything))
    tab.locator("#steps").evaluate("pane => pane.scrollTo(0, pane.scrollHeight)")
    expect(tab.locator(".row").last).to_contain_text("re item-499.")
    assert tab.locator(".row").count() < 80
    assert facts(tab, "#totals")["Cost"] == "unknown"


def test_an_empty_trace_says_so(show, path):
    Trace(path).close()
    tab = show(path)
    press(tab, "j", "c", "p")
    expect(tab.locator("#rows")).to_have_text("This trace has no steps yet.")
