"""Files that fork with a conversation, and a sandbox in which to run commands on them."""

from espy._exports import publish as _publish
from espy.workspace._errors import WorkspaceError
from espy.workspace._workspace import CommandResult, Workspace

__all__ = ["CommandResult", "Workspace", "WorkspaceError"]

_publish(__name__, [CommandResult, Workspace, WorkspaceError])
