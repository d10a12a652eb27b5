"""Telling which flow is better and what it costs, and searching for the best one."""

from espy._exports import publish as _publish
from espy.evals.evaluation import evaluate
from espy.evals.grading import ScorerError
from espy.evals.numbers import final_number
from espy.evals.recipe import Recipe
from espy.evals.report import Report
from espy.evals.scorers import exact, f1, fields, judge, number
from espy.evals.scores import Comparison, Score
from espy.evals.transcript import Run, apart
from espy.evals.tuning.ranking import Trial
from espy.evals.tuning.tune import tune
from espy.evals.tuning.tuned import Tuned

__all__ = [
    "Comparison",
    "Recipe",
    "Report",
    "Run",
    "Score",
    "ScorerError",
    "Trial",
    "Tuned",
    "apart",
    "evaluate",
    "exact",
    "f1",
    "fields",
    "final_number",
    "judge",
    "number",
    "tune",
]

_publish(__name__, [globals()[name] for name in __all__])
