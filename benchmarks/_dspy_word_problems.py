"""DSPy's side of word_problems.py. It runs in an environment of its own, which has DSPy and not espy.

It reads its task as JSON on stdin, and writes the arithmetic for each test item to the file that it is given.
"""

import json
import sys
from pathlib import Path

import dspy
from _word_problems import ARITHMETIC, FACTS, PARAMS, work_out


class Solve(dspy.Module):
    def __init__(self) -> None:
        self.facts = dspy.Predict(dspy.Signature("question -> facts", FACTS))
        self.arithmetic = dspy.Predict(dspy.Signature("question, facts -> expression", ARITHMETIC))

    def forward(self, question: str) -> dspy.Prediction:
        return self.arithmetic(question=question, facts=self.facts(question=question).facts)


def is_right(example: dspy.Example, prediction: dspy.Prediction, trace: object = None) -> bool:
    try:
        return abs(work_out(prediction.expression) - example.answer) < 1e-9
    except (ValueError, SyntaxError, TypeError, ZeroDivisionError):
        return False


def main(output: Path) -> None:
    task = json.load(sys.stdin)
    model = dspy.LM("openai/local", api_base=task["url"], api_key=task["key"], model_type="chat", **PARAMS)
    dspy.configure(lm=model)
    # Each item takes two requests, so the budget limits how many it may try.
    rows = task["train"][: task["budget"] // 2]
    train = [
        dspy.Example(question=row["question"], answer=row["answer"]).with_inputs("question") for row in rows
    ]
    # The items have no labels for either step's output, so there are no labelled demos to add.
    optimizer = dspy.BootstrapFewShot(is_right, max_labeled_demos=0, max_errors=len(train) + 1)
    program = optimizer.compile(Solve(), trainset=train)
    searched = len(model.history)
    answers = {}
    for row in task["test"]:
        try:
            answers[row["question"]] = program(question=row["question"]).expression
        except Exception as error:
            answers[row["question"]] = f"DSPy raised {type(error).__name__}."
        print(".", end="", file=sys.stderr, flush=True)
    requests = {"search": searched, "test": len(model.history) - searched}
    output.write_text(json.dumps({"version": dspy.__version__, "requests": requests, "answers": answers}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
