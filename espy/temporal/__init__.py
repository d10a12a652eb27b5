"""A batch job on many machines, through a Temporal server. It needs the `temporal` extra and asyncio."""

from espy._exports import publish as _publish
from espy.errors import needs_extra

with needs_extra("temporal", "Running on Temporal"):
    from espy.temporal.connection import connect
    from espy.temporal.submitter import submit_batch
    from espy.temporal.worker import run_worker

__all__ = ["connect", "run_worker", "submit_batch"]

_publish(__name__, [globals()[name] for name in __all__])
