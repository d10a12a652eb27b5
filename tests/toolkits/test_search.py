import logging

import pytest

from espy import ToolError
from espy.toolkits import SerpAPI, Wikipedia

PAGES = [
    {"title": "Rust (fungus)", "index": 2, "extract": "A plant disease."},
    {"title": "Rust", "index": 1, "extract": "An iron oxide.", "fullurl": "https://wiki.example/Rust"},
]


@pytest.mark.parametrize("pages", [PAGES, dict(enumerate(PAGES))])
async def test_wikipedia_gives_introductions_in_rank_order(web, pages):
    web.on("/w/api.php", {"query": {"pages": pages}})
    [search] = Wikipedia(base_url=web.url).tools
    result = await search.run({"query": "rust & action=edit"})
    assert result == "# Rust\nhttps://wiki.example/Rust\nAn iron oxide.\n\n# Rust (fungus)\nA plant disease."
    assert (web.last.query["gsrsearch"], web.last.query["action"]) == (["rust & action=edit"], ["query"])
    assert web.last.headers["user-agent"].startswith("espy-agents/")


async def test_wikipedia_says_when_it_finds_nothing_fails_or_cuts(web):
    [search] = Wikipedia(base_url=f"{web.url}/api.php", max_chars=60).tools
    assert "No Wikipedia article" in await search("xyzzy")
    web.on("/api.php", {"query": {"pages": PAGES}})
    assert "[Cut after 60" in await search("rust")
    for body, status, reason in [
        ({"error": {"info": "busy"}}, 200, "busy"),
        ("<p>", 200, "JSON"),
        ("", 503, "503"),
    ]:
        web.on("/api.php", body, status)
        with pytest.raises(ToolError, match=reason):
            await search("rust")


async def test_wikipedia_sends_your_contact_and_asks_for_one_when_it_is_limited(web, caplog):
    web.on("/w/api.php", "", 429)
    for user_agent in ("my-bot/1.0 (me@example.com)", None):
        assert not caplog.messages
        with pytest.raises(ToolError, match="429"):
            await Wikipedia(base_url=web.url, user_agent=user_agent).tools[0]("rust")
        assert web.last.headers["user-agent"].startswith(user_agent or "espy-agents/")
    assert "user_agent=" in caplog.text
    with pytest.raises(ValueError, match="one line"):
        Wikipedia(user_agent="my-bot\r\nCookie: a")


async def test_the_language_picks_the_edition(network):
    await Wikipedia(language="de").tools[0]("Rost")
    assert str(network.requests[0].url).startswith("https://de.wikipedia.org/w/api.php?")
    with pytest.raises(ValueError, match="such as 'en'"):
        Wikipedia("elsewhere.example/")


@pytest.mark.parametrize(
    ("answer", "result"),
    [
        ({"answer_box": {"result": "29"}}, "Answer: 29"),
        ({"answer_box": [{"snippet": "29 years"}]}, "Answer: 29 years"),
        ({"answer_box": {"temperature": 21, "thumbnail": "https://x.example"}}, "Answer: temperature: 21"),
        ({"knowledge_graph": {"title": "Oslo", "description": "A city"}}, "title: Oslo; description: A city"),
        (
            {"organic_results": [{"title": "T", "snippet": "S", "link": "L"}] * 9},
            "\n\n".join(["T\nS\nL"] * 5),
        ),
        (
            {"error": "none", "search_metadata": {"status": "Success"}},
            "No results for 'age'. Try other words.",
        ),
    ],
)
async def test_serpapi_gives_the_answer_and_first_results(web, answer, result):
    web.on("/search.json", answer)
    [search] = SerpAPI("test-key", location="Austin, Texas", hl="en", gl="us", base_url=web.url).tools
    assert await search.run({"query": "age"}) == result
    sent = {
        "engine": "google",
        "location": "Austin, Texas",
        "hl": "en",
        "gl": "us",
        "q": "age",
        "api_key": "test-key",
    }
    assert web.last.query == {name: [value] for name, value in sent.items()}


@pytest.mark.parametrize("status", [200, 401, 429])
async def test_serpapi_errors_and_logs_hold_no_key(web, status, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("SERPAPI_API_KEY", "for-serpapi-only")
    with pytest.raises(ValueError, match="api_key="):
        SerpAPI(base_url=web.url)
    web.on("/search.json", {"error": "Invalid key test-key"}, status)
    with pytest.raises(ToolError, match=r"Invalid key \[hidden\]"):
        await SerpAPI("test-key\n", base_url=web.url).tools[0]("age")
    assert "test-key" not in caplog.text


async def test_serpapi_takes_its_key_to_no_other_origin(web, other):
    web.on("/search.json", status=302, location=f"{other.url}/?api_key=test-key")
    with pytest.raises(ToolError, match="another origin"):
        await SerpAPI("test-key", base_url=web.url).tools[0]("age")
    assert other.requests == []


def test_serpapi_asks_for_its_key(monkeypatch):
    monkeypatch.delenv("SERPAPI_API_KEY", raising=False)
    with pytest.raises(ValueError, match="SERPAPI_API_KEY"):
        SerpAPI()
