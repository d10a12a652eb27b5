"""One action over a whole data set, which resumes where it was stopped."""

from espy.batch.job import Summary
from espy.batch.runner import run_batch

__all__ = ["Summary", "run_batch"]
