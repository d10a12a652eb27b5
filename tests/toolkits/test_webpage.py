"""The guard is tested on a fake resolver and transport: none of its addresses is ever connected to."""

import pytest

from espy import ToolError
from espy.toolkits import WebPage

PUBLIC, PUBLIC_V6 = "93.184.215.14", "2606:2800:21f:cb07::1"
STORY = "The café by the harbour opened in spring, and the fishermen came every morning for coffee. "
PAGE = (
    '<html><head><meta charset="{charset}"><script>track()</script></head><body>'
    '<nav><a href="/">Home</a></nav>'
    f'<article><h1>Harbour news</h1><p>{STORY * 4}</p><p>See the <a href="/menu">menu</a> for what they '
    "serve on Sundays and holidays.</p></article><footer>Cookie settings</footer></body></html>"
)


def reader(**options):
    return WebPage(**options).tools[0]


@pytest.mark.parametrize(
    ("charset", "content_type"),
    [("utf-8", "text/html"), ("cp1252", "text/html; charset=windows-1252"), ("windows-1252", "text/html")],
)
async def test_it_gives_the_main_text(web, charset, content_type):
    web.on("/old", status=301, location="/news")
    web.on("/news", PAGE.format(charset=charset).encode(charset), content_type=content_type)
    text = await reader(allow_private=["127.0.0.1"]).run({"url": f"{web.url}/old"})
    assert STORY in text
    assert f"[menu]({web.url}/menu)" in text
    assert not any(noise in text for noise in ("track()", "Cookie settings", "Home"))


async def test_a_long_page_is_cut_and_can_be_continued(web):
    web.on("/a.txt", "a" * 10 + "b" * 5, content_type="text/plain")
    web.on("/endless", web.flood, content_type="text/plain")
    read = reader(allow_private=True, max_chars=10)
    assert (
        await read(f"{web.url}/a.txt")
        == "a" * 10 + "\n[Cut after 10 of 15 characters. To go on, read it with offset=10.]"
    )
    assert await read(f"{web.url}/a.txt", offset=10) == "bbbbb"
    assert "of over 4,194,304" in await read(f"{web.url}/endless")


async def test_what_is_not_a_readable_page_is_refused(web):
    web.on("/a.pdf", "%PDF-1.7", content_type="application/pdf")
    web.on("/app", "<html><body><script>run()</script></body></html>", content_type="text/html")
    web.on("/gone", status=404)
    for path, reason in {
        "/a.pdf": "application/pdf",
        "/app": "no readable text",
        "/gone": "HTTP 404",
    }.items():
        with pytest.raises(ToolError, match=reason):
            await reader(allow_private=True)(web.url + path)


async def test_the_real_resolver_refuses_this_machine(web):
    for url in (web.url, web.url.replace("127.0.0.1", "localhost")):
        with pytest.raises(ToolError, match="not a public address"):
            await reader()(url)
    assert web.requests == []


@pytest.mark.parametrize(
    "host",
    [
        *(
            "127.0.0.1",
            "0.0.0.0",
            "10.1.2.3",
            "172.16.0.9",
            "192.168.7.7",
            "169.254.7.7",
            "100.64.0.9",
            "224.0.0.9",
        ),
        *(
            "192.0.0.77",
            "2130706433",
            "0x7f.1",
            "127.1",
            "[::1]",
            "[::]",
            "[fe80::9]",
            "[fc00::9]",
            "[fec0::9]",
        ),
        *("[::ffff:10.1.2.3]", "[::10.1.2.3]", "[64:ff9b::a01:203]", "[2002:a01:203::]"),
        *("inside.example", "mixed.example", "open.example@10.1.2.3"),
    ],
)
async def test_private_addresses_are_refused_directly_and_after_a_redirect(network, host):
    network.names = {
        "open.example": [PUBLIC],
        "inside.example": ["10.1.2.3"],
        "mixed.example": [PUBLIC, "::1"],
    }
    network.redirects["open.example"] = f"http://{host}/"
    for url in (f"http://{host}/", "http://open.example/"):
        with pytest.raises(ToolError, match="not a public address"):
            await reader()(url)
    assert network.reached == [PUBLIC]


async def test_it_connects_to_the_address_that_it_checked(network):
    answers = iter([[PUBLIC], ["10.1.2.3"]])
    network.names["shifty.example"] = lambda: next(answers)
    await reader()("shifty.example/page")
    [request] = network.requests
    assert str(request.url) == f"https://{PUBLIC}/page"
    assert request.headers["host"] == request.extensions["sni_hostname"] == "shifty.example"


async def test_a_dead_address_gives_way_to_the_next(network):
    network.names["open.example"], network.dead = [PUBLIC_V6, PUBLIC], {PUBLIC_V6}
    assert await reader()("http://open.example") == "{}"
    assert network.reached == [PUBLIC_V6, PUBLIC]


@pytest.mark.parametrize("allowed", ["Wiki.example", ["10.1.0.0/16"], ["10.1.2.3"]])
async def test_the_user_can_allow_some_private_hosts(network, allowed):
    network.names = {"wiki.example": ["10.1.2.3"], "bank.example": ["10.9.9.9"]}
    network.redirects["wiki.example"] = "http://bank.example"
    with pytest.raises(ToolError, match=r"bank\.example is not a public"):
        await reader(allow_private=allowed)("http://wiki.example")
    assert network.reached == ["10.1.2.3"]


@pytest.mark.parametrize(
    "url",
    [
        "file:///notes.txt",
        "ftp://open.example",
        "",
        "http://",
        "http://[",
        "http://a:99999",
        "nowhere.example",
    ],
)
async def test_bad_urls_are_refused(network, url):
    with pytest.raises(ToolError, match=r"http or https URL|not found"):
        await reader()(url)
    assert network.requests == []


async def test_a_latin_1_label_means_what_it_means_to_a_browser(web):
    web.on("/a.txt", "5 €".encode("cp1252"), content_type="text/plain; charset=iso-8859-1")
    assert await reader(allow_private=True)(f"{web.url}/a.txt") == "5 €"


async def test_raised_text_does_not_join_a_number(web):
    web.on(
        "/a", PAGE.format(charset="utf-8").replace("Sundays", "10<sup>5</sup> days"), content_type="text/html"
    )
    text = await reader(allow_private=True)(f"{web.url}/a")
    assert "days" in text and "105" not in text
