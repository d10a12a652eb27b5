"""A small web server on the loopback interface, and a network that is only pretended."""

import json
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address
from types import SimpleNamespace
from urllib.parse import parse_qs

import httpx


class WebServer(ThreadingHTTPServer):
    """Answers `{}` unless told otherwise, and keeps each request."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.routes, self.requests, self.closing = {}, [], threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,)).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def on(self, path, body=b"", status=200, **headers):
        """`body` is bytes, text, JSON data, or a function from the request to one of these or to chunks."""
        self.routes[path] = (body, status, {name.replace("_", "-"): value for name, value in headers.items()})

    def drip(self, _):
        while not self.closing.wait(0.01):
            yield b" "

    def flood(self, _):
        while not self.closing.is_set():
            yield b"word " * 20_000

    @property
    def last(self):
        return self.requests[-1]


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        path, _, query = self.path.partition("?")
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        request = SimpleNamespace(
            method=self.command,
            target=self.path,
            path=path,
            query=parse_qs(query),
            headers=self.headers,
            body=body,
        )
        self.server.requests.append(request)
        body, status, headers = self.server.routes.get(path, ({}, 200, {}))
        body = body(request) if callable(body) else body
        body = json.dumps(body) if isinstance(body, dict | list) else body
        body = body.encode() if isinstance(body, str) else body
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            for chunk in [body] if isinstance(body, bytes) else body:
                self.wfile.write(chunk)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = do_HEAD = answer

    def log_message(self, *_):
        pass


class FakeNetwork:
    """Stands in for the resolver and the transport, so that no socket is opened whatever the guard does."""

    def __init__(self):
        self.names, self.redirects, self.requests, self.dead = {}, {}, [], set()

    async def getaddrinfo(self, host, port, **_):
        with suppress(ValueError):
            return [(0, 0, 0, "", (str(ip_address(host)), 0))]
        with suppress(OSError):  # Like a real resolver, it reads 0x7f.1 as a number.
            return [(0, 0, 0, "", (socket.inet_ntoa(socket.inet_aton(host)), 0))]
        if host not in self.names:
            raise socket.gaierror
        found = self.names[host]
        return [(0, 0, 0, "", (each, 0)) for each in (found() if callable(found) else found)]

    def transport(self, **_):
        return httpx.MockTransport(self.answer)

    def answer(self, request):
        self.requests.append(request)
        if request.url.host in self.dead:
            raise httpx.ConnectError("no route")
        if location := self.redirects.get(request.headers["host"]):
            return httpx.Response(302, headers={"location": location}, stream=httpx.ByteStream(b""))
        return httpx.Response(200, headers={"content-type": "text/plain"}, stream=httpx.ByteStream(b"{}"))

    @property
    def reached(self):
        return [request.url.host for request in self.requests]


def named(tools, name):
    return next(each for each in tools if each.name == name)
