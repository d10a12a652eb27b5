"""One action over a whole data set, which resumes where it was stopped."""

from espy._exports import publish as _publish
from espy.batch.job import Summary
from espy.batch.runner import run_batch

__all__ = ["Summary", "run_batch"]

_publish(__name__, [globals()[name] for name in __all__])
