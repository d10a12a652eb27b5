"""An async agent engine that can branch."""

from espy.agent import Agent
from espy.budget import Budget
from espy.completions import function_completion, io_completion, partial_completion, stream_completion
from espy.embedding import EmbeddingModel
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
from espy.events import ActionEnd, ActionStart, Event, ModelEnd, ModelStart, Note, Token, ToolEnd, ToolStart
from espy.function import Function
from espy.images import Image
from espy.journal_block import journal
from espy.journaling import JournalStore
from espy.listeners import AgentListener, Handle
from espy.messages import Message, ToolCall
from espy.model import CompletionModel, default_model
from espy.outputs import PartialStream
from espy.react import react
from espy.react_text import react_text
from espy.request import Model, Request, Schema
from espy.stack import MessageStack
from espy.stream import Stream
from espy.tokens import estimate_tokens
from espy.toolbox import Toolbox
from espy.tools import Tool, ToolContext, tool
from espy.usage import Price, Usage
from espy.waking import Signal
from espy.watching import EventStream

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
    "CompletionModel",
    "ContextOverflowError",
    "DeadlockError",
    "EmbeddingModel",
    "EspyError",
    "Event",
    "EventStream",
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
    "RateLimitError",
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
    "ToolCall",
    "ToolContext",
    "ToolEnd",
    "ToolError",
    "ToolStart",
    "Toolbox",
    "UnknownTriggerWarning",
    "Usage",
    "default_model",
    "estimate_tokens",
    "function_completion",
    "io_completion",
    "journal",
    "partial_completion",
    "react",
    "react_text",
    "stream_completion",
    "tool",
]
