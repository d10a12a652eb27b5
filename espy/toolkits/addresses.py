"""The guard that keeps a URL chosen by a model or a stranger away from private networks."""

from __future__ import annotations

import socket
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

import anyio

from espy import ToolError

_NAT64 = IPv6Network("64:ff9b::/96")
# Some Python releases call most of this block global, though clouds run internal services in it.
_PROTOCOL_ASSIGNMENTS = IPv4Network("192.0.0.0/24")


class AddressGuard:
    """Passes public addresses, and the host names, addresses and networks in `allowed`."""

    def __init__(self, allowed: Iterable[str] = ()) -> None:
        self._hosts: set[str] = set()
        self._networks: list[IPv4Network | IPv6Network] = []
        for entry in allowed:
            try:
                self._networks.append(ip_network(entry, strict=False))
            except ValueError:
                if "/" in entry or ":" in entry:
                    raise ValueError(
                        f"{entry!r} is not a host name, address or network, such as 'wiki.example' or "
                        "'10.0.0.0/8'. Leave out any scheme, port and path."
                    ) from None
                self._hosts.add(entry.lower().rstrip("."))

    async def resolve(self, host: str) -> list[str]:
        """The addresses of `host`. Connect to these, not to the name, whose next answer could differ."""
        try:
            found = await anyio.getaddrinfo(host, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            raise ToolError(f"The host {host} was not found. Check the URL.") from None
        addresses = list(dict.fromkeys(str(entry[4][0]) for entry in found))
        if host.rstrip(".") not in self._hosts and not all(map(self._passes, addresses)):
            raise ToolError(f"Refused: {host} is not a public address, and the user has not allowed it.")
        return addresses

    def _passes(self, text: str) -> bool:
        address = ip_address(text)
        return _is_public(address) or any(address in network for network in self._networks)


def _is_public(address: IPv4Address | IPv6Address) -> bool:
    if isinstance(address, IPv6Address):
        inner = (
            IPv4Address(address.packed[-4:])
            if address in _NAT64
            else address.ipv4_mapped or address.sixtofour
        )
        if inner:
            return _is_public(inner)
        if address.is_site_local:
            return False
    special = address.is_multicast or address.is_reserved or address in _PROTOCOL_ASSIGNMENTS
    return address.is_global and not special
