"""A batch job on many machines, through a Temporal server. It needs the `temporal` extra and asyncio."""

from espy.errors import needs_extra

with needs_extra("temporal", "Running on Temporal"):
    from espy.temporal.connection import connect
    from espy.temporal.submitter import submit_batch
    from espy.temporal.worker import run_worker

__all__ = ["connect", "run_worker", "submit_batch"]
