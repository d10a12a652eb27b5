"""Chooses the proxy for an address from the environment, and never shows the proxy's password."""

from __future__ import annotations

import ipaddress
from contextlib import suppress
from importlib.util import find_spec
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

THIS_COMPUTER = ("localhost", "127.0.0.1", "::1", "0.0.0.0", "::")


def proxy_for(scheme: str, host: str, port: int | None) -> str | None:
    """The URL of the proxy for a server, or `None` if it is reached directly.

    Raises:
        ValueError: The proxy cannot be used. The message names its variable, and no part of its value.
    """
    proxies = getproxies()
    kind = scheme if proxies.get(scheme) else "all"
    proxy = proxies.get(kind, "").strip()
    if not proxy or _is_exempt(scheme, host, port, proxies.get("no", "")):
        return None
    url = proxy if "://" in proxy else f"http://{proxy}"
    variable = f"{kind.upper()}_PROXY"
    if not _is_proxy_url(url):
        raise ValueError(
            f"{variable} is not a proxy's address, such as http://USER:PASSWORD@HOST:PORT. "
            "In a password, write # as %23, / as %2F and ? as %3F."
        )
    if url.lower().startswith("socks") and find_spec("socksio") is None:
        raise ValueError(f"{variable} names a SOCKS proxy, which needs a package. Run: pip install socksio.")
    return url


def _is_proxy_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_address = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    # A password with an unescaped #, / or ? ends the address early, and the user's name becomes the host.
    is_whole = url.count("@") == parts.netloc.count("@") and url.isprintable()
    return has_address and is_whole and parts.scheme in ("http", "https", "socks5", "socks5h")


def _is_exempt(scheme: str, host: str, port: int | None, no_proxy: str) -> bool:
    """Whether `NO_PROXY` or the system's settings exempt a server. urllib reads only the plainest entries."""
    name = f"[{host}]" if ":" in host else host
    address = f"{name}:{port or (443 if scheme == 'https' else 80)}"
    for written in no_proxy.lower().split(","):
        entry = written.strip().removeprefix(f"{scheme}://")
        if entry in ("*", name, address):
            return True
        if entry.startswith("*.") and (name.endswith(entry[1:]) or address.endswith(entry[1:])):
            return True
        with suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False):
                return True
    return bool(proxy_bypass(address))
