"""Client CPU time beside other agent libraries, against a loopback mock. It takes about half an hour.

The first run installs the peers with uv. Each sample is a new process, and the drivers take turns.
CPU time drifts on shared cores, so compare only the figures of one run.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tarfile
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import trustme
from _mock import PEERBENCH, mock_server

ROOT = Path(__file__).resolve().parents[1]
VENV = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "espy-bars/peers"
PYTHON = VENV / "bin/python"
SDKS = {"sdk": "bare SDK", "tuned": "tuned SDK", "tuned_aiohttp": "tuned on aiohttp"}
PEERS = {
    "agno": "agno",
    "openai_agents": "OpenAI Agents",
    "langchain": "LangChain",
    "pydantic_ai": "pydantic-ai",
}
TITLES = {"espy": "espy", **SDKS, **PEERS}
PACKAGES = ("openai", "agno", "openai-agents", "langchain", "pydantic-ai-slim")
MOST_SLOW_SAMPLES = 3


class Workload(NamedTuple):
    title: str
    unit: str = "ms"
    is_slow: bool = False


WORKLOADS = {
    "cold": Workload("process start to first reply", "s"),
    "turn": Workload("one turn"),
    "hist2000": Workload("a turn on 2,000 messages"),
    "votes": Workload("a vote of 8 on 2,000 messages", is_slow=True),
    "burst": Workload("a chunk of 2,000 that come at once", "µs"),
    "paced": Workload("a chunk of 1,000 that come 1 ms apart", "µs"),
    "tools": Workload("a loop of 5 tool calls"),
    "fanout": Workload("1,000 conversations at once", "s", is_slow=True),
    "construct": Workload("building an agent with 10 tools"),
    "turn-tls": Workload("one turn, with TLS"),
    "fanout-tls": Workload("1,000 conversations at once, with TLS", "s", is_slow=True),
    "streams-tls": Workload("a chunk of 200 paced streams of 50 chunks, with TLS", "µs", is_slow=True),
    "long-tls": Workload("a chunk of 200 paced streams of 250 chunks, with TLS", "µs", is_slow=True),
}
HEADLINES = ("turn", "hist2000", "votes", "tools", "fanout", "streams-tls")
IN_ONE_MS = {"s": 0.001, "ms": 1, "µs": 1000}
Medians = dict[str, float]  # By the title of a column.
Samples = dict[str, dict[str, list[dict[str, float]]]]  # By workload, and then by the title of a column.


class Column(NamedTuple):
    driver: str
    espy_folder: Path = ROOT


def install_peers() -> None:
    """Every driver runs in this one environment, so all have the same SDK."""
    if not PYTHON.exists():
        subprocess.run(["uv", "venv", "--quiet", "--python", "3.11", VENV], check=True)
    sync = ["uv", "pip", "sync", "--quiet", "--compile-bytecode", "--python", PYTHON]
    subprocess.run([*sync, PEERBENCH / "requirements.txt"], check=True)


def check_out(revision: str, folder: Path) -> Path:
    archive = folder / "espy.tar"
    subprocess.run(["git", "archive", "--output", archive, revision, "espy"], cwd=ROOT, check=True)
    copy = Path(tempfile.mkdtemp(dir=folder))
    with tarfile.open(archive) as files:
        files.extractall(copy, filter="data")
    return copy


def measure(column: Column, workload: str, url: str, authority: Path) -> dict[str, float]:
    # The environment is bare, so that no key or proxy reaches a library.
    variables = {"PATH": os.defpath, "LANG": "C.UTF-8", "PYTHONPATH": str(column.espy_folder)}
    if url.startswith("https"):
        variables["SSL_CERT_FILE"] = str(authority)
    command = [PYTHON, PEERBENCH / "worker.py", column.driver, workload.removesuffix("-tls"), url]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300)
    if done.returncode:
        sys.exit(f"{column.driver} failed at {workload}:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def take_samples(columns: dict[str, Column], workloads: list[str], rounds: int, folder: Path) -> Samples:
    for source in {column.espy_folder for column in columns.values()}:
        subprocess.run([PYTHON, "-m", "compileall", "-q", source / "espy", PEERBENCH], check=True)
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "authority.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    samples: Samples = defaultdict(lambda: defaultdict(list))
    with mock_server() as plain, mock_server(folder / "server.pem") as secure:
        for workload in workloads:
            print(f"Measuring {workload}.", file=sys.stderr)
            url = secure if workload.endswith("-tls") else plain
            for _ in range(min(rounds, MOST_SLOW_SAMPLES) if WORKLOADS[workload].is_slow else rounds):
                for title, column in columns.items():
                    samples[workload][title].append(measure(column, workload, url, folder / "authority.pem"))
    return samples


def medians(samples: Samples, workload: str, cost: str = "cpu", scale: float = 1) -> Medians:
    columns = samples[workload].items()
    return {title: statistics.median(each[cost] for each in taken) * scale for title, taken in columns}


def lead(costs: Medians) -> str:
    """How many times less espy uses than the best peer."""
    peers = [costs[title] for title in PEERS.values() if title in costs]
    if not peers or "espy" not in costs:
        return ""
    times = min(peers) / costs["espy"]
    return f"{times:.0f}" if times >= 10 else f"{times:.1f}"


def print_table(headings: list[str], rows: list[list[str]]) -> None:
    print()
    for cells in [headings, ["---", *["--:"] * (len(headings) - 1)], *rows]:
        print(f"| {' | '.join(cells)} |")


def report(samples: Samples, titles: list[str]) -> None:
    """Print the table of docs/performance.md, and then the README's."""
    rows: dict[str, Medians] = {}
    for name in samples:
        title, unit, _ = WORKLOADS[name]
        rows[f"`{name}`: {title}, {unit}"] = medians(samples, name, scale=IN_ONE_MS[unit])
        if name == "fanout":
            rows["their peak memory, MB"] = medians(samples, name, "memory")
    lines = []
    for title, costs in rows.items():
        figures = [f"{cost:,.0f}" if cost >= 100 else f"{cost:.3g}" for cost in costs.values()]
        lines.append([title, *figures, lead(costs)])
    print_table(["workload", *titles, "best peer ÷ espy"], lines)
    headlines = [
        [WORKLOADS[name].title, lead(medians(samples, name))] for name in HEADLINES if name in samples
    ]
    print_table(["workload", "times less CPU than the best peer"], headlines)
    pins = (PEERBENCH / "requirements.txt").read_text().split()
    print("\n" + ", ".join(pin.replace("==", " ") for pin in pins if pin.partition("==")[0] in PACKAGES))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-d", "--drivers", nargs="+", choices=TITLES, default=list(TITLES))
    parser.add_argument("-w", "--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("-n", "--samples", type=int, default=5, help="a slow workload takes at most 3")
    parser.add_argument(
        "--against", nargs="*", default=[], metavar="COMMIT", help="other commits of espy, if any"
    )
    parser.add_argument("--json", type=Path, help="a file for every sample")
    args = parser.parse_args()

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))  # For the fan-out.
    install_peers()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        columns = {TITLES[driver]: Column(driver) for driver in args.drivers}
        for revision in args.against:
            columns[f"espy at {revision}"] = Column("espy", check_out(revision, folder))
        samples = take_samples(columns, args.workloads, args.samples, folder)
    if args.json:
        args.json.write_text(json.dumps(samples))
    report(samples, list(columns))


if __name__ == "__main__":
    main()
