"""The CPU time to load an OpenAPI spec, against PyYAML's C loader parsing the same file.

Usage: python benchmarks/spec_load.py [SPEC]
"""

import gc
import sys
import time
from pathlib import Path

import yaml

from espy.toolkits import OpenAPIToolkit

DEFAULT = Path(__file__).resolve().parents[2] / "shared/data/openapi/openai.yaml"
ROUNDS = 5
TARGET = 1.5


def main() -> None:
    path = Path(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT
    if not path.is_file():
        print(f"Skipped: there is no spec at {path}. Give one as the argument.")
        return

    def load() -> OpenAPIToolkit:
        return OpenAPIToolkit(path, base_url="http://api.invalid", methods="all")

    def use() -> object:
        kit = load()
        return [each.parameters for each in kit.operations], kit.tools[-1]("create a chat completion")

    jobs = {
        "CSafeLoader": lambda: yaml.load(path.read_bytes(), yaml.CSafeLoader),
        "OpenAPIToolkit": load,
        "with every schema and a search": use,
    }
    best = dict.fromkeys(jobs, float("inf"))
    for _ in range(ROUNDS):
        for name, job in jobs.items():
            gc.collect()
            start = time.process_time()
            job()
            best[name] = min(best[name], time.process_time() - start)
    print(f"{path.name}, {path.stat().st_size / 1e6:.1f} MB, best of {ROUNDS}; the target is {TARGET} times")
    for name, seconds in best.items():
        print(f"{name:32}{seconds:7.3f} s{seconds / best['CSafeLoader']:7.2f} times")


if __name__ == "__main__":
    main()
