"""A workspace's tools, as a model is shown them."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import attrs

from espy import Agent, Tool, ToolContext, tool
from espy.toolkits.file_tools import FileTools
from espy.toolkits.limits import MAX_CHARS
from espy.workspace._view import OUTPUT, View

F = TypeVar("F", bound=Callable[..., Any])


def shortened(text: str, longest: int, advice: str = "") -> str:
    """`text`, cut in the middle if it is too long. A command says the most at its start and at its end."""
    if len(text) <= longest:
        return text
    half = longest // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters are left out here.{advice}]\n{text[-half:]}"


def _described_as(original: Callable[..., Any]) -> Callable[[F], F]:
    def describe(fn: F) -> F:
        fn.__doc__ = original.__doc__
        return fn

    return describe


@attrs.frozen
class Tools:
    _on_view: Callable[[Agent, Callable[[View], str]], Awaitable[str]]
    _run: Callable[[Agent, str, int], Awaitable[Any]]

    def make(self, *, is_confined: bool) -> list[Tool[..., Any]]:
        on_files = (self.list_directory, self.read_file, self.search_files, self.write_file, self.edit_file)
        tools: list[Tool[..., Any]] = [tool(each, repeatable=True, sequential=True) for each in on_files]
        return [
            *tools,
            tool(self.run_command, repeatable=is_confined, approval=not is_confined, sequential=True),
        ]

    @_described_as(FileTools.list_directory)
    async def list_directory(self, ctx: ToolContext, path: str = ".") -> str:
        return await self._on_view(ctx.agent, lambda view: view.tools.list_directory(path))

    @_described_as(FileTools.read_file)
    async def read_file(self, ctx: ToolContext, path: str, line: int = 1, offset: int = 0) -> str:
        return await self._on_view(ctx.agent, lambda view: view.tools.read_file(path, line, offset))

    @_described_as(FileTools.search_files)
    async def search_files(self, ctx: ToolContext, text: str = "", path: str = ".", glob: str = "*") -> str:
        return await self._on_view(ctx.agent, lambda view: view.tools.search_files(text, path, glob))

    async def write_file(self, ctx: ToolContext, path: str, content: str) -> str:
        """Create a text file, or replace all of its content.

        Args:
            path: The file, relative to the top folder. Missing folders are made.
            content: The whole text of the file.
        """
        return await self._on_view(ctx.agent, lambda view: view.write_file(path, content))

    async def edit_file(self, ctx: ToolContext, path: str, old: str, new: str) -> str:
        """Replace one piece of text in a file.

        Args:
            path: The file, relative to the top folder.
            old: The exact text to replace. It must be in the file only once.
            new: The text to put in its place.
        """
        return await self._on_view(ctx.agent, lambda view: view.edit_file(path, old, new))

    async def run_command(self, ctx: ToolContext, command: str) -> str:
        """Run a shell command in the top folder. Its changes to the files there stay, and its processes end.

        Args:
            command: The command, for /bin/sh. It gets no input.
        """
        result = await self._run(ctx.agent, command, MAX_CHARS)
        advice = (
            f' To see them, read_file "{OUTPUT}" with offset={MAX_CHARS // 2}. No command can see that file.'
        )
        output = shortened(result.output, MAX_CHARS, advice).replace("\0", " ")
        return f"Exit status {result.status}.\n{output}".rstrip("\n")
