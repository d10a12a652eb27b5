"""Keeps the module paths of earlier releases, such as `espy.agent.Agent`, working for imports and pickles.

Each old module is a small stand-in in `sys.modules`, where both `import` and `pickle` look first.
"""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType

from espy._engine.approval import Approval, Snapshot, Waiting
from espy._engine.context import Meter
from espy._engine.output_limit import CutByBudgetError
from espy._engine.registry import Registration
from espy._engine.turn_lock import Turn
from espy._tools.json_schema import Mismatch
from espy._tools.notation import Parameter
from espy._values.prices import ListPrice

# Each old module, and the names in `espy.__all__` that it defined.
_EXPORTED = {
    "agent": ["Agent"],
    "budget": ["Budget"],
    "completions": ["function_completion", "io_completion", "partial_completion", "stream_completion"],
    "embedding": ["EmbeddingModel"],
    "events": [
        "ActionEnd",
        "ActionStart",
        "Event",
        "ModelEnd",
        "ModelStart",
        "Note",
        "Token",
        "ToolEnd",
        "ToolStart",
    ],
    "function": ["Function"],
    "images": ["Image"],
    "journal_block": ["journal"],
    "journaling": ["JournalStore"],
    "listeners": ["AgentListener", "Handle"],
    "messages": ["Message", "ToolCall"],
    "model": ["CompletionModel", "default_model"],
    "outputs": ["PartialStream"],
    "react": ["react"],
    "react_text": ["react_text"],
    "request": ["Model", "Request", "Schema"],
    "stack": ["MessageStack"],
    "stream": ["Stream"],
    "tokens": ["estimate_tokens"],
    "toolbox": ["Toolbox"],
    "tools": ["Tool", "ToolContext", "tool"],
    "usage": ["Price", "Usage"],
    "waking": ["Signal"],
    "watching": ["EventStream"],
}

# The internal classes that old pickles name, and the class that loads each one now.
_PICKLED: dict[str, type] = {
    "approval.Approval": Approval,
    "approval.State": Snapshot,
    "approval.Waiting": Waiting,
    "call.CutByBudgetError": CutByBudgetError,
    "function._Param": Parameter,
    "listeners.Registration": Registration,
    "runs.Meter": Meter,
    "turns.Turn": Turn,
    "usage.ListPrice": ListPrice,
    "values.Mismatch": Mismatch,
}

# The old pickle of a model that has made a call names its wire, in one of these modules.
_WIRE_MODULES = ["providers.anthropic", "providers.chat", "providers.responses"]


def keep_old_paths(espy: ModuleType) -> None:
    """Make the old modules importable. `espy` is the package, with its exported names already set."""
    for module, names in _EXPORTED.items():
        stand_in = _stand_in(module)
        for name in names:
            setattr(stand_in, name, getattr(espy, name))
        # `espy.react` and `espy.react_text` are functions, and must stay so.
        vars(espy).setdefault(module, stand_in)
    for path, cls in _PICKLED.items():
        module, _, name = path.rpartition(".")
        setattr(_stand_in(module), name, cls)
    for module in _WIRE_MODULES:
        vars(_stand_in(module))["__getattr__"] = _wire_class


def _stand_in(module: str) -> ModuleType:
    name = f"espy.{module}"
    if name not in sys.modules:
        sys.modules[name] = module_from_spec(ModuleSpec(name, loader=None))
    return sys.modules[name]


def _wire_class(name: str) -> type:
    """Import a wire only when a pickle asks for it, because `import espy` loads none."""
    if name == "Chat":
        from espy.providers.wires.chat import Chat

        return Chat
    if name == "Messages":
        from espy.providers.wires.anthropic import Messages

        return Messages
    if name == "Responses":
        from espy.providers.wires.responses import Responses

        return Responses
    raise AttributeError(f"This module has moved, and has no attribute {name!r}.")
