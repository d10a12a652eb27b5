"""Actions that chain, vote, refine and search. They use only public names, as a flow of your own would."""

from espy._exports import publish as _publish
from espy.flows._rejected import RejectedError
from espy.flows.best_of_n import BestOfN
from espy.flows.branches import fan_out
from espy.flows.cascade import Cascade
from espy.flows.chain import Chain
from espy.flows.refine import Refine
from espy.flows.search import Node, Search
from espy.flows.self_consistency import SelfConsistency, Vote
from espy.flows.tree_of_thought import TreeOfThought

__all__ = [
    "BestOfN",
    "Cascade",
    "Chain",
    "Node",
    "Refine",
    "RejectedError",
    "Search",
    "SelfConsistency",
    "TreeOfThought",
    "Vote",
    "fan_out",
]

_publish(__name__, [globals()[name] for name in __all__])
