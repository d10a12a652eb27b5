"""The page, in headless Chromium. Every test also checks that it asks for nothing and logs no error."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anyio
import pytest

from espy import Agent, Price
from espy.evals import evaluate, number
from tests.evals.helpers import adder, careful, plain, sums

playwright = pytest.importorskip("playwright.sync_api", reason="needs playwright")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = [
    pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH"),
    pytest.mark.xdist_group("page"),
]
ATTACK = "</style></title><img src=x onerror=\"document.title='run'\"><script>alert(1)</script><!-- &amp;"


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def show(browser, tmp_path):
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


def test_it_plots_compares_and_shows_the_differing_items_side_by_side_at_any_width(show):
    tab = show({"plain": plain, "careful": careful}, sums())
    assert tab.locator("#comparisons td").all_inner_texts()[:3] == ["careful vs plain", "better", "+50.0"]
    assert tab.locator("article").count() == 10
    assert tab.locator("article").first.locator("dd, .answer p").all_inner_texts() == [
        *("1 + 1", "2"),
        *("It is 2.", "It is -1."),
    ]
    for width in (1200, 360):
        tab.set_viewport_size({"width": width, "height": 800})
        assert tab.evaluate("document.documentElement.scrollWidth") <= width
        cheap, good = boxes(tab, ".point circle")
        assert 0 < cheap["x"] < good["x"] < width - good["width"] and good["y"] < cheap["y"]
        interval = boxes(tab, ".point line")[0]
        assert interval["y"] < cheap["y"] < interval["y"] + interval["height"]
        left, right = boxes(tab, "article:first-of-type .answer")
        assert left["y"] == right["y"] and left["x"] + left["width"] <= right["x"]


def test_text_from_items_flows_and_errors_stays_text(show):
    async def saying(agent, item):
        return f"{ATTACK} 1"

    async def raising(agent, item):
        raise ValueError(ATTACK)

    tab = show({ATTACK: saying, "b" * 300: raising}, [{ATTACK: ATTACK + "\ud800", "answer": 1}], repeats=2)
    tab.set_viewport_size({"width": 360, "height": 800})
    assert tab.locator("img, script").count() == 0 and tab.title() == "espy report"
    texts = tab.locator("article").first.locator("dt, .answer p").all_inner_texts()
    assert texts == [ATTACK, "answer", *[f"ValueError: {ATTACK}"] * 2, *[f"{ATTACK} 1"] * 2]
    assert tab.evaluate("document.documentElement.scrollWidth") <= 360


def test_one_flow_with_scores_of_any_size_shows_its_lowest(show):
    tab = show({"plain": plain}, sums(120), lambda item, result: -100.0 * item["answer"])
    assert tab.locator("article dd").first.inner_text() == "119 + 119"
    assert "100 of 120 are shown" in tab.locator("details").inner_text()


def test_long_answers_of_many_flows_keep_the_page_small(show, tmp_path):
    def flow(place):
        async def answer(agent, item):
            return '"' * 5000 + str(item["answer"] if item["answer"] % 10 == 2 * place else -1)

        return answer

    tab = show({f"f{place}": flow(place) for place in range(5)}, sums(100))
    assert 1e6 < (tmp_path / "report.html").stat().st_size < 7e6
    assert tab.locator("details:has(article)").count() == 10
