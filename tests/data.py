"""Where the public test data is: beside the repository, unless `ESPY_TEST_SHARED` names another folder."""

import os
from pathlib import Path

SHARED = Path(os.environ.get("ESPY_TEST_SHARED") or Path(__file__).parents[2] / "shared").resolve()
