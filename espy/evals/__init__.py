"""Telling which flow is better and what it costs, and searching for the best one."""

from espy._exports import publish as _publish
from espy.evals.answers import final_number
from espy.evals.evaluation import evaluate
from espy.evals.grading import ScorerError
from espy.evals.recipe import Recipe
from espy.evals.report import Comparison, Report, Score
from espy.evals.scorers import exact, judge, number
from espy.evals.tuning.race import Trial
from espy.evals.tuning.tune import Tuned, tune

__all__ = [
    "Comparison",
    "Recipe",
    "Report",
    "Score",
    "ScorerError",
    "Trial",
    "Tuned",
    "evaluate",
    "exact",
    "final_number",
    "judge",
    "number",
    "tune",
]

_publish(__name__, [globals()[name] for name in __all__])
