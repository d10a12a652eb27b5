"""Asking a tool's `approval` whether one call must wait for a person."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Any

from espy._tools.json_schema import Mismatch
from espy._tools.tool import HiddenArgument, Tool, context_parameters
from espy.errors import ToolError


async def needs_approval(tool: Tool[..., Any], arguments: Mapping[str, Any], context: HiddenArgument) -> bool:
    """The function sees the values that the tool would get, so "500" for a number cannot slip past it.

    Raises:
        ToolError: The arguments are not valid.
    """
    try:
        values = tool.validate(arguments)
    except Mismatch as error:
        raise ToolError(f"Invalid arguments for {tool.name}: {error}") from None
    if not callable(tool.approval):
        return tool.approval
    keywords = _defaults(tool) | values | _fixed(tool.__wrapped__)
    hidden = dict.fromkeys(context_parameters(tool), context)
    params = inspect.signature(tool.approval).parameters
    takes_all = any(param.kind is Parameter.VAR_KEYWORD for param in params.values())
    given = {name: value for name, value in keywords.items() if takes_all or name in params}
    given |= {name: value for name, value in hidden.items() if name in params}
    answer = tool.approval(**given)
    return bool(await answer if inspect.isawaitable(answer) else answer)


def _defaults(tool: Tool[..., Any]) -> dict[str, Any]:
    """The defaults of the arguments that the model may leave out."""
    params = inspect.signature(tool.__wrapped__).parameters.values()
    return {
        param.name: param.default
        for param in params
        if param.default is not param.empty and param.name in tool.args
    }


def _fixed(fn: Callable[..., Any]) -> dict[str, Any]:
    """The arguments that `functools.partial` has set, which the model never gives."""
    if not isinstance(fn, functools.partial):
        return {}
    target = fn.func.__wrapped__ if isinstance(fn.func, Tool) else fn.func
    positional = inspect.signature(target).bind_partial(*fn.args).arguments
    return {**positional, **fn.keywords}
