"""An async agent engine that can branch."""

from espy._actions.completions import (
    function_completion,
    io_completion,
    partial_completion,
    stream_completion,
)
from espy._actions.react import react
from espy._actions.react_text import react_text
from espy._agent.agent import Agent
from espy._concurrency import Signal, run_together
from espy._engine.buffer import MessageStack
from espy._engine.events import (
    ActionEnd,
    ActionStart,
    Embedded,
    Event,
    ModelEnd,
    ModelStart,
    Note,
    Reasoning,
    Token,
    ToolArguments,
    ToolEnd,
    ToolStart,
)
from espy._engine.listeners import AgentListener, Handle
from espy._engine.run import action_ids
from espy._engine.tool_call import ToolContext
from espy._engine.toolbox import Toolbox
from espy._exports import publish as _publish
from espy._layers.budget.limits import Budget
from espy._layers.embedding import EmbeddingModel
from espy._replay.block import journal
from espy._replay.cache import cache
from espy._replay.recorded import recorded
from espy._replay.records import JournalStore
from espy._streams.events import EventStream
from espy._streams.partial import PartialStream
from espy._streams.stream import Stream
from espy._tools.notation import Function
from espy._tools.provider_tool import ProviderTool
from espy._tools.tool import Tool, tool
from espy._values.messages import Citation, Message, ToolCall
from espy._values.parts import File, Image
from espy._values.prices import Price
from espy._values.request import Model, Request, Schema
from espy._values.tokens import estimate_tokens
from espy._values.usage import Usage
from espy.errors import (
    ActionCancelledError,
    ActionTimeoutError,
    AuthError,
    BudgetError,
    ContextOverflowError,
    DeadlockError,
    EspyError,
    IncompleteReplyError,
    InvalidOutputError,
    MissingExtraError,
    Paused,
    ProviderError,
    RateLimitError,
    RefusalError,
    ReplayError,
    StepLimitError,
    StorageError,
    ToolError,
    UnknownTriggerWarning,
)
from espy.providers.model import CompletionModel, default_model

__all__ = [
    "ActionCancelledError",
    "ActionEnd",
    "ActionStart",
    "ActionTimeoutError",
    "Agent",
    "AgentListener",
    "AuthError",
    "Budget",
    "BudgetError",
    "Citation",
    "CompletionModel",
    "ContextOverflowError",
    "DeadlockError",
    "Embedded",
    "EmbeddingModel",
    "EspyError",
    "Event",
    "EventStream",
    "File",
    "Function",
    "Handle",
    "Image",
    "IncompleteReplyError",
    "InvalidOutputError",
    "JournalStore",
    "Message",
    "MessageStack",
    "MissingExtraError",
    "Model",
    "ModelEnd",
    "ModelStart",
    "Note",
    "PartialStream",
    "Paused",
    "Price",
    "ProviderError",
    "ProviderTool",
    "RateLimitError",
    "Reasoning",
    "RefusalError",
    "ReplayError",
    "Request",
    "Schema",
    "Signal",
    "StepLimitError",
    "StorageError",
    "Stream",
    "Token",
    "Tool",
    "ToolArguments",
    "ToolCall",
    "ToolContext",
    "ToolEnd",
    "ToolError",
    "ToolStart",
    "Toolbox",
    "UnknownTriggerWarning",
    "Usage",
    "action_ids",
    "cache",
    "default_model",
    "estimate_tokens",
    "function_completion",
    "io_completion",
    "journal",
    "partial_completion",
    "react",
    "react_text",
    "recorded",
    "run_together",
    "stream_completion",
    "tool",
]

_publish(__name__, [globals()[name] for name in __all__])
