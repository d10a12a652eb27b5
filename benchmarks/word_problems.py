"""Four ways to solve word problems with the real local model, in one table from `espy eval`.

Usage: python benchmarks/word_problems.py FOLDER

The run takes half an hour or more, and resumes from FOLDER. The items are from SVAMP (Patel et al. 2021,
MIT licence), in ../shared/data. The recipe is tuned on items that the table does not use.
"""

import subprocess
import sys
from pathlib import Path

ITEMS = Path(__file__).resolve().parents[2] / "shared/data/svamp.jsonl"
FLOWS = Path(__file__).resolve().with_name("_word_problems.py")
TESTED = 20
SHARED = ["--score", "number:answer", "-m", "local", "--concurrency", "1", "--cache", "cache.db"]


def main(folder: Path) -> None:
    def espy(*arguments: str) -> None:
        subprocess.run([sys.executable, "-m", "espy", *arguments, *SHARED], cwd=folder, check=True)

    folder.mkdir(exist_ok=True)
    lines = ITEMS.read_bytes().splitlines(keepends=True)
    (folder / "test.jsonl").write_bytes(b"".join(lines[:TESTED]))
    (folder / "train.jsonl").write_bytes(b"".join(lines[50:]))
    espy("tune", "train.jsonl", "--prompt", "question", "--budget-requests", "200", "-o", "tuned")
    flows = [f"{FLOWS}:{name}" for name in ("direct", "steps", "vote")]
    espy("eval", *flows, "tuned/recipe.json", "test.jsonl", "-o", "runs")


if __name__ == "__main__":
    if len(sys.argv) < 2 or not ITEMS.exists():
        print("Skipped: this takes half an hour, so it needs a FOLDER to resume from, and ../shared/data.")
        sys.exit()
    main(Path(sys.argv[1]))
