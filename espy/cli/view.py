"""`espy view`: a trace as a web page."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from espy.cli.terminal import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("trace", metavar="TRACE", type=Path, help="a file that --trace or ESPY_TRACE wrote")
    parser.add_argument(
        "-o",
        "--output",
        metavar="PAGE",
        type=Path,
        help="the page to write (default: TRACE, ending in .html)",
    )


def run(args: argparse.Namespace) -> int:
    from espy.observe import write_page

    page = args.output or f"{os.path.splitext(args.trace)[0]}.html"
    write_page(args.trace, page)
    say(f"wrote {page}")
    return 0
