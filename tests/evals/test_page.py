"""The page, in headless Chromium. Every test also checks that it asks for nothing and logs no error."""

import itertools
import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anyio
import pytest

from espy import Agent, Budget, Price, RateLimitError
from espy.evals import evaluate, exact, number, tune
from tests.browser import browser, in_browser, playwright  # noqa: F401  `browser` is a fixture.
from tests.evals.helpers import Model, adder, careful, labelled, plain, sums
from tests.evals.test_tune_flow import agent_of, doubling, learning, replying

pytestmark = in_browser
ATTACK = "</style></title><img src=x onerror=\"document.title='run'\"><script>alert(1)</script><!-- &amp;"


@pytest.fixture
def show(browser, tmp_path):  # noqa: F811
    requests = []
    errors = []
    page = tmp_path / "report.html"
    tab = browser.new_page(viewport={"width": 1200, "height": 900}, offline=True)
    tab.on("request", lambda request: requests.append(request.url))
    tab.on("console", lambda message: message.type == "error" and errors.append(message.text))

    def show(flows, items, scorer=None, **options):
        agent = Agent(None, adder(price=Price(1, 2)))
        scorer = scorer or number("answer")
        run = partial(evaluate, flows, items, scorer, tmp_path, agent=agent, progress=False, **options)
        if flows:
            with ThreadPoolExecutor() as pool:  # This thread runs playwright's loop.
                pool.submit(anyio.run, run).result()
        tab.goto(page.as_uri())
        return tab

    yield show
    tab.close()
    assert errors == []
    assert [url for url in requests if not url.startswith("data:")] == [page.as_uri()]


def boxes(tab, selector):
    return [each.bounding_box() for each in tab.locator(selector).all()]


def headings(tab):
    return tab.locator("article > h3").all_inner_texts()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_says_who_won_plots_it_and_marks_the_wrong_answers_at_any_width(show, scheme):
    tab = show({"plain": plain, "careful": careful}, sums())
    tab.emulate_media(color_scheme=scheme)
    assert tab.locator("h1").inner_text().startswith("careful won, by 50.0 points over plain (100.0% against")
    assert tab.locator("#comparisons td").all_inner_texts()[:3] == ["careful vs plain", "better", "+50.0"]
    assert headings(tab) == [f"item {n}" for n in range(1, 20, 2)]
    first = tab.locator("article").first
    assert first.locator("dd, .badge, .answer > .text, .reason").all_inner_texts() == [
        *("1 + 1", "2"),
        *("wrong", "It is -1.", "Its final number is -1."),
        *("right", "It is 2."),
    ]
    background = tab.evaluate("getComputedStyle(document.body).backgroundColor")
    assert (background == "rgb(255, 255, 255)") == (scheme == "light")
    first.locator("summary").last.click()
    playwright.expect(first.locator(".message .text")).to_have_text(["1 + 1 carefully", "It is 2."])
    for width in (1200, 400):
        tab.set_viewport_size({"width": width, "height": 800})
        assert tab.evaluate("document.documentElement.scrollWidth") <= width
        cheap, good = boxes(tab, ".point circle")
        assert 0 < cheap["x"] < good["x"] < width - good["width"] and good["y"] < cheap["y"]


def test_each_flows_wrong_failed_and_unscored_items_can_be_listed_and_searched(show, tmp_path):
    async def shaky(agent, item):
        problems = {"0": ValueError("a bug"), "2": RateLimitError("slow down")}
        if item["answer"] in problems:
            raise problems[item["answer"]]
        return await plain(agent, item)

    rows = "".join(f"{n} + {n},{2 * n},{'ab'[n % 2]}\n" for n in range(4))
    (tmp_path / "sums.csv").write_text(f"Sums\n\nquestion,answer,kind\n{rows}")
    scorers = {"right": number("answer"), "short": lambda item, result: (False, "Too wordy.")}
    tab = show({"plain": plain, "shaky": shaky}, tmp_path / "sums.csv", scorers, repeats=2, by="kind")
    assert "too many items are unscored" in tab.locator("h1").inner_text()
    assert tab.locator("section:has(h2:text('By kind')) td").all_inner_texts()[4:] == [
        "b",
        "2",
        "0.0%",
        "0.0%",
    ]
    tab.select_option("#flow", "shaky")
    for outcome, line in (("failed", 4), ("unscored", 5), ("wrong", 7)):
        tab.select_option("#outcome", outcome)
        assert headings(tab) == [f"sums.csv, line {line}"]
        assert tab.locator("article .badge").all_inner_texts() == [outcome] * 2
    tab.select_option("#scorer", "short")
    assert len(headings(tab)) == 2
    tab.fill("#search", "2 + ")
    assert (headings(tab), tab.locator("mark").all_inner_texts()) == (["sums.csv, line 6"], ["2 +"])


def test_labels_get_their_scores_and_their_commonest_confusions(show):
    async def no_birds(agent, item):
        return item["label"].replace("bird", "Fruit.")

    tab = show({"f": no_birds}, labelled(24), exact("label"))
    labels, confusions = (
        each.all_inner_texts() for each in (tab.locator("section").nth(n).locator("td") for n in (0, 1))
    )
    assert labels == ["fruit", "8", "100.0%", "tool", "8", "100.0%", "bird", "8", "0.0%"]
    assert confusions == ["bird", "fruit", "8"]


def test_markers_never_hide_each_other(show):
    tab = show({f"f{n}": plain for n in range(9)} | {"careful": careful}, sums(6))
    for width in (1200, 700, 400):
        tab.set_viewport_size({"width": width, "height": 800})
        centres = [(box["x"], box["y"]) for box in boxes(tab, ".point circle")]
        assert min(itertools.starmap(math.dist, itertools.combinations(centres, 2))) >= 20


def test_text_from_items_flows_models_and_errors_stays_text(show):
    async def saying(agent, item):
        return await agent.ask(f"1 {ATTACK}") + ATTACK

    async def raising(agent, item):
        raise ValueError(ATTACK)

    columns = {ATTACK: ATTACK + "\ud800", "answer": 1, **{f"c{n}": n for n in range(30)}}
    tab = show({ATTACK: saying, "b" * 300: raising}, [columns], {ATTACK: lambda *_: (0, ATTACK)}, by=ATTACK)
    tab.set_viewport_size({"width": 400, "height": 800})
    tab.locator("article summary").first.click()
    playwright.expect(tab.locator(".message.user .text")).to_have_text(f"1 {ATTACK}")
    assert (tab.locator("img").count(), tab.locator("script").count(), tab.title()) == (0, 2, "espy report")
    assert tab.locator("article dt").all_inner_texts() == list(columns)
    texts = tab.locator(".answer > .text, .reason").all_inner_texts()
    assert texts == [f"It is -1.{ATTACK}", ATTACK, f"ValueError: {ATTACK}"]
    assert tab.evaluate("document.documentElement.scrollWidth") <= 400


def test_one_flow_with_scores_of_any_size_shows_its_lowest_first(show):
    tab = show({"plain": plain}, sums(120), lambda item, result: -100.0 * item["answer"])
    assert headings(tab)[:2] == ["item 119", "item 118"]
    tab.get_by_text("Show more (69 left)").click()
    assert len(headings(tab)) == 100


def test_a_capped_page_has_the_wrong_items_and_names_the_file_with_the_rest(show, tmp_path):
    async def wordy(agent, item):
        return " " * 30_000 + str(item["answer"] if item["answer"] < 990 else -1)

    tab = show({"f": wordy}, sums(500))
    assert (tmp_path / "report.html").stat().st_size < 9e6
    assert headings(tab) == [f"item {n}" for n in range(495, 500)]
    assert "results.jsonl has them all" in tab.locator("#found").inner_text()


def test_a_searchs_page_has_each_trial_the_frontier_the_total_and_the_recipes(show, tmp_path):
    agent = agent_of(Model(replying(learning)))
    options = {"flow": doubling, "output": tmp_path, "budget": Budget(requests=300), "progress": False}
    with ThreadPoolExecutor() as pool:
        tuned = pool.submit(anyio.run, partial(tune, agent, sums(60), number("answer"), **options)).result()
    tab = show(None, None)
    tab.set_viewport_size({"width": 400, "height": 800})
    assert tab.locator("#trials tr").count() == 1 + len(tuned.trials)
    assert tab.locator("figure").last.locator(".point").count() == len(tuned.frontier)
    assert f"{tuned.usage.requests} requests" in tab.locator("#spent").inner_text()
    line, recipe = tab.locator(".recipe").last.locator(".box").all_inner_texts()
    assert line == f'agent.around("pick", Recipe.load("{tmp_path}/pick.json"))'
    assert tuned.steps["pick"].examples[-1][0] in recipe
    assert tab.evaluate("document.documentElement.scrollWidth") <= 400
