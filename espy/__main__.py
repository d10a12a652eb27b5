"""`python -m espy`, the same as the `espy` command."""

import sys

from espy.cli import main

if __name__ == "__main__":
    sys.exit(main())
