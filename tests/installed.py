"""Checks an installed `espy` command from outside the checkout: `python -m tests.installed PATH`."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.loopback import KEY, Server

with Server() as server, tempfile.TemporaryDirectory() as folder:

    def espy(*arguments, **variables):
        options = {"cwd": folder, "env": {"PATH": os.defpath, "HOME": folder, **variables}, "text": True}
        return subprocess.run([sys.argv[1], *arguments], input="", capture_output=True, **options)

    server.reply("Hello there.")
    asked = espy("ask", "Hi", "--trace", "run.jsonl", OPENAI_BASE_URL=server.url, OPENAI_API_KEY=KEY)
    assert (asked.returncode, asked.stdout) == (0, "Hello there.\n"), asked
    viewed = espy("view", "run.jsonl", "-o", "run.html")
    assert "Hello there." in Path(folder, "run.html").read_text(), viewed
    keyless = espy("ask", "Hi")
    assert keyless.returncode and "[local]" in keyless.stderr and "Traceback" not in keyless.stderr, keyless
    served = espy("serve")
    assert served.returncode and "[serve]" in served.stderr and "Traceback" not in served.stderr, served
print(f"{sys.argv[1]} works")
