"""DSPy's side of tune_intents.py. It runs in an environment of its own, which has DSPy and not espy.

It reads its task as JSON on stdin, and writes each program's answers to the file that it is given.
"""

import json
import sys
from pathlib import Path
from typing import Literal

import dspy


def main(output: Path) -> None:
    task = json.load(sys.stdin)
    server = {"api_base": task["url"], "api_key": task["key"], "model_type": "chat"}
    model = dspy.LM("openai/local", temperature=0, max_tokens=100, **server)
    dspy.configure(lm=model)
    labels = tuple(sorted({row["category"] for row in task["train"]}))

    class Classify(dspy.Signature):
        text: str = dspy.InputField()
        category: Literal[labels] = dspy.OutputField()

    train = [dspy.Example(**row).with_inputs("text") for row in task["train"]]
    fixed = dspy.LabeledFewShot().compile(dspy.Predict(Classify), trainset=train)
    answers = {"dspy-labeled": {}, "dspy-nearest": {}}
    for row in task["test"]:
        answers["dspy-labeled"][row["text"]] = answer(fixed, row["text"])
    for row, nearest in zip(task["test"], task["nearest"], strict=True):
        program = dspy.Predict(Classify)
        program.demos = [train[index] for index in nearest]
        answers["dspy-nearest"][row["text"]] = answer(program, row["text"])
    output.write_text(json.dumps({"version": dspy.__version__, "answers": answers}))


def answer(program: dspy.Module, text: str) -> str | None:
    try:
        category = program(text=text).category
    except Exception as error:
        print(f"DSPy failed: {error!r:.200}", file=sys.stderr)
        return None
    print(".", end="", file=sys.stderr, flush=True)
    return category


if __name__ == "__main__":
    main(Path(sys.argv[1]))
