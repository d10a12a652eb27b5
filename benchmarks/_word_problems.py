"""What both sides of word_problems.py share. It imports neither espy nor DSPy."""

import re

FACTS = "Pick out the facts that the question needs."
ARITHMETIC = "Write the arithmetic that answers the question, as one Python expression."
PARAMS = {"temperature": 0, "max_tokens": 120}
_EXPRESSION = re.compile(r"[(\d][\d.() ]*(?:[-+*/][ (]*\d[\d.() ]*)+")


def work_out(reply: str) -> float:
    """The value of the reply's first sum. The pattern lets through only numbers and the four operations."""
    found = _EXPRESSION.search(reply.replace("$", ""))
    if found is None:
        raise ValueError(f"There is no arithmetic in {reply!r:.100}")
    return float(eval(found[0].strip().removesuffix(".")))
