"""Tools that run at the provider."""

from __future__ import annotations

import json
from typing import Any, Literal, NoReturn, get_args

from espy._tools.tool import Tool
from espy._values.request import ProviderSchema
from espy.errors import ToolError

Name = Literal["web_search", "code_execution"]


class ProviderTool(Tool[[], NoReturn]):
    """A tool that the provider runs within one reply: `ProviderTool("web_search", max_uses=3)`.

    It stands in `tools=`, and counts as repeatable. It fires no tool event, and what it found is in the
    reply's text and `citations`. A provider that lacks it gives a `ProviderError` before anything is sent.

    Args:
        name: `"web_search"` or `"code_execution"`.
        **options: The provider's own fields for the tool, which are sent as they are.
    """

    def __init__(self, name: Name, /, **options: Any) -> None:
        if name not in get_args(Name):
            raise ValueError(f'A ProviderTool is "web_search" or "code_execution", not {name!r:.60}.')
        try:
            options = json.loads(json.dumps(options, allow_nan=False))
        except (TypeError, ValueError) as error:
            raise TypeError(f"The options of {name} must be JSON values: {error}.") from None
        super().__init__(_cannot_run_here, name=name, repeatable=True, parameters={})
        self.schema = ProviderSchema(name, "", options)

    @property
    def args(self) -> dict[str, Any]:
        """It has none that a model could pass to espy."""
        return {}

    def __eq__(self, other: object) -> bool:
        return self.schema == other.schema if isinstance(other, ProviderTool) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"ProviderTool({self.name!r})"


def _cannot_run_here(**_: Any) -> NoReturn:
    raise ToolError("This tool runs only at the provider, so it cannot be called as a function.")
