"""The chat page, in headless Chromium. Every test also checks that it reaches only its server."""

import re

import anyio
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from espy import Agent, Citation, Message, Price, ProviderError
from espy.flows import SelfConsistency
from espy.serve import create_app
from espy.testing import ScriptedModel
from tests.browser import browser, in_browser, playwright  # noqa: F401  `browser` is a fixture.
from tests.serve.threads import Shop, anyone

pytestmark = in_browser
expect = playwright.expect
expect.set_options(timeout=20_000)


@pytest.fixture
def address(tmp_path):
    return str(tmp_path / "chat.db")


@pytest.fixture
def shop():
    shop = Shop()
    yield shop
    shop.go = True


@pytest.fixture
def visit(browser, port, store):  # noqa: F811
    """Opens the page of an app that is mounted below the root."""
    context = browser.new_context(viewport={"width": 1000, "height": 600})
    requests = []
    errors = []
    context.on("request", lambda request: requests.append(request.url))
    context.on("weberror", lambda error: errors.append(error.error))
    context.on("console", lambda line: "Failed to load" in line.text or errors.append(line.text))

    def visit(agents, **options):
        app = create_app(agents, conversations=store, **options)
        tab = context.new_page()
        tab.goto(port.serve(Starlette(routes=[Mount("/chat", app)])) + "/chat")
        expect(tab.locator("#agent:visible, #key:visible")).to_be_visible()
        return tab

    yield visit
    context.close()
    assert errors == []
    assert [url for url in requests if not url.startswith(f"{port.url}/chat")] == []


def say(tab, text):
    """Type wherever the focus is."""
    tab.keyboard.insert_text(text)
    tab.keyboard.press("Enter")


def said(tab):
    return expect(tab.locator("#log > .said, #log > .markdown"))


def until_idle(tab):
    expect(tab.locator("#log .usage").last).to_be_visible()
    expect(tab.get_by_role("status")).to_be_empty()


def press(tab, name):
    """Reach a control with the keyboard alone, and press it."""
    control = tab.get_by_role("button", name=name, exact=True)
    expect(control).to_be_visible()
    for _ in range(30):
        tab.keyboard.press("Shift+Tab")
        if control.evaluate("node => node === document.activeElement"):
            return tab.keyboard.press("Enter")
    pytest.fail(f"The keyboard cannot reach {name}.")


def test_a_reply_streams_and_a_reload_or_a_second_tab_loses_nothing(visit, shop):
    tab = visit(shop.agent)
    say(tab, "slow")
    said(tab).to_have_text(["slow", "re"])
    expect(tab.get_by_role("status")).to_have_text("Working…")
    tab.keyboard.type("a draft")
    tab.reload()
    second = tab.context.new_page()
    second.goto(tab.url)
    for each in (tab, second):
        said(each).to_have_text(["slow", "re"])
    say(second, "also")
    said(tab).to_have_text(["slow", "re", "also"])
    shop.go = True
    for each in (tab, second):
        said(each).to_have_text(["slow", "re slow", "also", "re also"])
        until_idle(each)
        expect(each.get_by_role("alert")).to_be_empty()
        expect(each.locator("#text")).to_be_focused()
    expect(tab.locator("#text")).to_have_value("a draft")


def test_a_reply_has_markdown_folded_reasoning_sources_and_its_cost(visit):
    text = "# Title\n**a** *b* `c` 2*3*4 a_b_c\n\n3. x\n   - y\n4. z\n\n"
    text += "```\n**raw**\n```\n|h|i|\n|-|-|\n|1|2|\n> q"
    cited = [Citation("faq.md", "Returns", page=2)]
    reply = Message("assistant", text, reasoning="Let me think.", citations=cited)
    tab = visit(Agent(None, ScriptedModel([reply], price=Price(1000, 1000))))
    say(tab, "Hi")
    until_idle(tab)
    assert tab.locator("#log > .markdown").inner_html() == (
        "<h2>Title</h2><p><strong>a</strong> <em>b</em> <code>c</code> 2*3*4 a_b_c</p>"
        '<ol start="3"><li><p>x</p><ul><li><p>y</p></li></ul></li><li><p>z</p></li></ol>'
        '<pre tabindex="0"><code>**raw**</code></pre>'
        "<table><tr><th>h</th><th>i</th></tr><tr><td>1</td><td>2</td></tr></table>"
        "<blockquote><p>q</p></blockquote>"
    )
    expect(tab.get_by_text("Let me think.")).to_be_hidden()
    tab.get_by_text("Reasoning").click()
    expect(tab.get_by_text("Let me think.")).to_be_visible()
    expect(tab.locator(".sources li")).to_have_text("faq.md · Returns · page 2")
    tokens, cost = re.fullmatch(r"(\d+) tokens .* \$(.*)", tab.locator(".usage").inner_text()).groups()
    assert float(cost) == int(tokens) / 1000


def test_a_models_text_runs_no_script_and_loads_nothing(visit, port):
    away = f"{port.url}/away"
    text = f"""<script>document.title = "ran"</script> <img src="{away}" onerror="document.title = 'ran'">
        ![a]({away}) [b](javascript:alert(1)) [c](JAVASCRIPT:alert(1)) [d](data:text/html,x) [e](//host/x)
        <iframe src="{away}"></iframe> <style>@import "{away}";</style> [![f]({away})]({away})
        [g]({away}"onmouseover="alert(1)) <meta http-equiv="refresh" content="0;url={away}">
        \n{">" * 5000} {"[*_`" * 5000}\n{"- " * 5000}x"""
    cited = [Citation("javascript:alert(1)", "<img src=x>")]
    tab = visit(Agent(None, ScriptedModel([Message("assistant", text, reasoning=text, citations=cited)])))
    say(tab, "<b>Hi</b>")
    until_idle(tab)
    expect(tab).to_have_title("<b>Hi</b>")
    assert tab.locator("#log").locator("script, img, iframe, style, meta, b, [onmouseover]").count() == 0
    targets = tab.locator("#log a").evaluate_all("links => links.map(link => link.href)")
    assert targets and all(target.startswith(away) for target in targets)


MARKDOWN = {
    "https://a.example/b_(c).": "<p><a>https://a.example/b_(c)</a>.</p>",
    "https://a.example。然后": "<p><a>https://a.example</a>。然后</p>",
    "1. a\n    ```\n    b\n    ```": "<ol><li><p>a</p><pre><code>b</code></pre></li></ol>",
    "    __init__": "<pre><code>__init__</code></pre>",
    "\\(a_1 * b_1\\) \\*": "<p>\\(a_1 * b_1\\) *</p>",
    "|a<br>b|`c\\|d` &amp;|\n|-|-|": "<table><tr><th>a<br>b</th><th><code>c|d</code> &amp;</th></tr></table>",
    "- a\nb\n- c\n\nd": "<ul><li><p>a\nb</p></li><li><p>c</p></li></ul><p>d</p>",
}


def test_markdown_as_models_write_it_is_the_same_streamed_as_whole(visit, shop):
    tab = visit(shop.agent)
    streamed = """text => {
        const node = markdown("");
        for (let end = 1; end <= text.length; end++) grow(node, markdown(text.slice(0, end)));
        return node.innerHTML;
    }"""
    for text, html in MARKDOWN.items():
        assert re.sub(r' \w+="[^"]*"', "", tab.evaluate(streamed, text)) == html


def test_a_selection_survives_a_streaming_reply(visit, shop):
    tab = visit(shop.agent)
    say(tab, "slow")
    said(tab).to_have_text(["slow", "re"])
    tab.locator("#log > .markdown p").dblclick(position={"x": 4, "y": 8})
    shop.go = True
    until_idle(tab)
    assert tab.evaluate("getSelection().toString()") == "re"


def test_a_double_click_decides_one_call(visit, shop):
    tab = visit(shop.agent, may_approve=anyone)
    say(tab, "refund 7 8")
    until_idle(tab)
    tab.get_by_role("button", name="Approve").last.dispatch_event("click", {"detail": 1})
    expect(tab.locator(".pending")).to_have_count(1)
    tab.get_by_role("button", name="Approve").dispatch_event("click", {"detail": 2})
    until_idle(tab)
    assert shop.refunded == [8]


def test_a_stopped_message_comes_back_though_the_tab_that_sent_it_is_gone(visit, shop):
    tab = visit(shop.agent)
    say(tab, "one")
    until_idle(tab)
    say(tab, "slow")
    said(tab).to_have_text(["one", "re one", "slow", "re"])
    second = tab.context.new_page()
    second.goto(tab.url)
    tab.close()
    said(second).to_have_text(["one", "re one", "slow", "re"])
    second.get_by_role("button", name="Stop").click()
    expect(second.locator("#text")).to_have_value("slow")
    said(second).to_have_text(["one", "re one"])


def test_stopped_messages_go_back_in_order_and_never_to_the_next_user(visit, shop):
    users = ["ann"]
    tab = visit(shop.agent, user=lambda request: users[-1])
    texts = ["slow", *"abcdefg"]  # They are more than the connections that a browser opens.
    for count, text in enumerate(texts, 1):
        say(tab, text)
        expect(tab.locator(".said")).to_have_count(count)
        said(tab).to_contain_text(["re"])
    tab.wait_for_function("() => thread.messages.length === 9")
    tab.get_by_role("button", name="Stop").click()
    expect(tab.locator("#text")).to_have_value("\n\n".join(texts))
    users.append("bob")
    tab.reload()
    expect(tab.locator("#agent")).to_be_visible()
    expect(tab.locator("#text")).to_have_value("")


def test_a_switch_turns_on_a_flow_whose_samples_are_shown(visit, shop):
    voter = Agent(None, ScriptedModel(["5", "4", "4"]))
    voter.around("vote", SelfConsistency(3))
    tab = visit({"shop": shop.agent, "voter": voter}, triggers=["vote"])
    expect(tab.get_by_role("switch")).to_have_count(0)
    tab.get_by_label("Agent").select_option("voter")
    tab.get_by_role("switch", name="vote").check()
    tab.locator("#text").focus()
    say(tab, "2 + 2?")
    until_idle(tab)
    second = tab.context.new_page()
    second.goto(tab.url)
    said(second).to_have_text(["2 + 2?", "4"])
    expect(second.get_by_role("switch", name="vote")).to_be_checked()
    second.get_by_text("3 samples").click()
    assert sorted(second.locator(".sample .markdown").all_inner_texts()) == ["4", "4", "5"]
    expect(second.locator(".sample:has(.winner) .markdown")).to_have_text("4")


def test_approving_and_denying_by_keyboard_at_400_px_in_dark_mode(visit, shop):
    tab = visit(shop.agent, may_approve=anyone)
    tab.set_viewport_size({"width": 400, "height": 700})
    tab.emulate_media(color_scheme="dark")
    say(tab, "refund 9007199254740993")
    expect(tab.locator(".pending")).to_contain_text('"order": 9007199254740993')
    press(tab, "Approve")
    said(tab).to_have_text(["refund 9007199254740993", "re refunded 9007199254740993"])
    until_idle(tab)
    expect(tab.locator("details")).not_to_have_attribute("open", "")
    say(tab, "refund 8")
    press(tab, "Deny")
    expect(tab.locator("#log > .markdown").last).to_contain_text("Denied")
    until_idle(tab)
    assert shop.refunded == [9007199254740993]
    say(tab, "wide" * 100)
    expect(tab.locator(".usage")).to_have_count(5)
    assert tab.evaluate("[document.body, $('scroller')].map(node => node.scrollWidth <= 400)") == [True, True]
    assert tab.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(20, 22, 28)"
    press(tab, "Chats")
    press(tab, "New chat")
    said(tab).to_have_count(0)
    expect(tab.locator("#text")).to_be_focused()


def test_a_decision_made_elsewhere_appears_even_with_the_model_down(visit, shop, store, port):
    tab = visit(shop.agent)
    say(tab, "refund 7")
    until_idle(tab)
    tab.reload()
    expect(tab.locator(".pending")).to_contain_text("is waiting for approval")
    expect(tab.get_by_role("button", name="Approve")).to_have_count(0)

    async def approve():
        [id] = await store.pending()
        async with store.open(id, shop.agent) as chat:
            chat.approve(chat.pending[0].id)
            with pytest.raises(ProviderError):
                await chat.resume()

    shop.error = ProviderError("Down.")
    with anyio.from_thread.start_blocking_portal() as portal:  # This thread runs playwright's loop.
        portal.call(approve)
    expect(tab.locator("details[open] .text").last).to_have_text("refunded 7")
    expect(tab.locator(".pending")).to_have_count(0)
    shop.error = None
    press(tab, "Continue")
    said(tab).to_have_text(["refund 7", "re refunded 7"])


def test_a_send_that_fails_or_is_stopped_keeps_its_text(visit, shop):
    tab = visit(shop.agent)

    def expect_back(text, reason):
        expect(tab.get_by_role("alert")).to_contain_text(reason)
        expect(tab.locator("#text")).to_have_value(text)
        expect(tab.locator("#text")).to_be_focused()
        said(tab).to_have_count(0)

    shop.error = ProviderError("Down.")
    say(tab, "slow")
    expect_back("slow", "The call to the model failed.")
    shop.error = None
    tab.context.set_offline(True)
    tab.keyboard.press("Enter")
    expect_back("slow", "The server cannot be reached.")
    tab.context.set_offline(False)
    tab.keyboard.press("Enter")
    said(tab).to_have_text(["slow", "re"])
    tab.get_by_role("button", name="Stop").click()
    expect_back("slow", "Stopped.")

    tab.keyboard.press("Enter")
    said(tab).to_have_text(["slow", "re"])
    tab.reload()
    said(tab).to_have_text(["slow", "re"])
    tab.request.post(
        tab.url.replace("#", "threads/") + "/stop"
    )  # To this tab, it is as if a worker had died.
    expect_back("slow", "The reply was cut short.")


def test_it_follows_the_newest_message_until_the_reader_scrolls_up(visit, shop):
    tab = visit(shop.agent)
    say(tab, "line\n" * 60)
    expect(tab.locator(".usage")).to_be_in_viewport()
    say(tab, "slow" + "\nline" * 60)
    expect(tab.locator("#log > .markdown").nth(1)).to_be_in_viewport()
    tab.evaluate("$('scroller').scrollTop = 0")
    expect(tab.locator("#newest")).to_be_visible()
    shop.go = True
    expect(tab.locator(".usage")).to_have_count(2)
    assert tab.evaluate("$('scroller').scrollTop") == 0
    tab.locator("#newest").click()
    expect(tab.locator(".usage").last).to_be_in_viewport()


def test_threads_are_listed_opened_and_deleted(visit, shop):
    tab = visit(shop.agent)
    for text in ("one", "two"):
        press(tab, "New chat")
        said(tab).to_have_count(0)
        expect(tab.locator("#text")).to_be_focused()
        say(tab, text)
        said(tab).to_have_text([text, f"re {text}"])
        until_idle(tab)
    expect(tab.locator("nav a")).to_have_text(["two", "one"])
    tab.get_by_role("link", name="one").click()
    said(tab).to_have_text(["one", "re one"])
    tab.once("dialog", lambda dialog: dialog.accept())
    tab.get_by_role("button", name="Delete one").click()
    expect(tab.locator("nav a")).to_have_text(["two"])
    said(tab).to_have_count(0)


def test_it_asks_for_the_key_where_one_is_set(visit, shop):
    tab = visit(shop.agent, api_key="sk-right")
    expect(tab.locator("#key")).to_be_focused()
    say(tab, "sk-wröng")
    expect(tab.get_by_role("alert")).to_contain_text("That key is not right.")
    say(tab, "sk-right")
    expect(tab.locator("#text")).to_be_focused()
    say(tab, "Hi")
    until_idle(tab)
    tab.reload()
    said(tab).to_have_text(["Hi", "re Hi"])
    assert "sk-right" not in tab.content() + tab.url + tab.evaluate("JSON.stringify(localStorage)")
