"""What a command may see, as the arguments of bubblewrap."""

from __future__ import annotations

import glob
import os
import shutil
import stat
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from espy.workspace._errors import WorkspaceError
from espy.workspace._store import Store

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store")
# The rest of /etc may hold keys.
_SETTINGS = (
    *("alternatives", "ld.so.*", "localtime", "passwd", "group", "nsswitch.conf", "hosts", "resolv.conf"),
    *(
        "ssl/certs",
        "ssl/openssl.cnf",
        "pki/ca-trust",
        "python3*",
        "java*",
        "fonts",
        "os-release",
        "mime.types",
    ),
)
# Only these parts of a Python's prefix are shown, since it may be `~/.local` or the home folder itself.
_PARTS_OF_PYTHON = ("bin", "lib", "lib64", "include", "pyvenv.cfg")
_ADVICE = (
    "Commands run only in a sandbox. Install bubblewrap, as with `apt install bubblewrap`, and allow it user "
    "namespaces. Or pass sandbox= a function, as for Docker, or None to run them unconfined."
)


def environment(root: Path, given: Mapping[str, str], home: str) -> dict[str, str]:
    """A command's variables. `python` is the folder's own, or else the one that is running."""
    locale = {name: value for name, value in os.environ.items() if name.startswith(("LANG", "LC_"))}
    pythons = [str(each / "bin") for each in (root / ".venv", Path(sys.prefix)) if (each / "bin").is_dir()]
    path = os.pathsep.join([*pythons, os.environ.get("PATH", os.defpath)])
    return {**locale, "PATH": path, "HOME": home, "TMPDIR": home, **given}


def dependencies_of(root: Path) -> list[Path]:
    """The folder's installed packages. A link that a repository came with must not open up other files."""
    found = [root / ".venv"] if (root / ".venv" / "pyvenv.cfg").is_file() else []
    if (root / "node_modules").is_dir() and not (root / "node_modules").is_symlink():
        found.append(root / "node_modules")
    running = Path(os.path.realpath(sys.prefix))
    return [*found, running] if root in running.parents and running not in found else found


def _pythons(root: Path) -> Iterator[Path]:
    """The parts of the running Python, and of the one that the folder's `.venv` was made from."""
    prefixes = [Path(sys.prefix), Path(sys.base_prefix)]
    for program in (Path(sys.executable), root / ".venv" / "bin" / "python"):
        for _ in range(10):
            if not program.is_symlink():
                break
            program = Path(os.path.normpath(program.parent / os.readlink(program)))
            prefix = program.parent.parent
            if any(prefix.glob("lib/python3*/os.py")):
                prefixes.append(prefix)
    for prefix in dict.fromkeys([*prefixes, *(each.resolve() for each in prefixes)]):
        if not any(prefix.is_relative_to(each) for each in (*_SYSTEM, root)) and prefix != Path("/"):
            yield from (prefix / part for part in _PARTS_OF_PYTHON)


def _read_only(paths: Iterable[str | Path]) -> list[str]:
    return [word for path in paths for word in ("--ro-bind-try", str(path), str(path))]


class Bubblewrap(NamedTuple):
    """The program, once it is known to work here.

    Attributes:
        has_overlays: Whether it can lay a copy's changes over its base, on the store's file system.
    """

    program: str
    has_overlays: bool

    def command_line(
        self,
        command: str,
        root: Path,
        files: Sequence[str],
        shared: Sequence[Path],
        temp: Path,
        *,
        network: bool,
    ) -> list[str]:
        """The program to run. `files` are the arguments that put the fork's files at `root`."""
        settings = [path for pattern in _SETTINGS for path in glob.glob(f"/etc/{pattern}")]
        inside = [path for path in shared if path.is_relative_to(root)]
        outside = [path for path in shared if path not in inside]
        return [
            *_confined(self.program),
            *["--share-net"] * network,
            *_read_only(settings),
            *("--bind", str(temp), "/tmp", "--bind", str(temp), "/dev/shm"),
            *_read_only([*_pythons(root), *outside]),
            *files,
            *_read_only(inside),
            *("--remount-ro", "/dev", "--remount-ro", "/", "--chdir", str(root)),  # Those two are in memory.
            *("--", "/bin/sh", "-c", command),
        ]


def _confined(program: str) -> list[str]:
    # Run by root, bubblewrap keeps the power to undo its own mounts unless that is dropped.
    isolation = ["--unshare-all", "--cap-drop", "ALL", "--die-with-parent", "--new-session"]
    return [program, *isolation, *_read_only(_SYSTEM), "--proc", "/proc", "--dev", "/dev"]


def overlay(base: Path, changes: Path, work: Path, root: Path) -> list[str]:
    work.mkdir()
    return ["--overlay-src", str(base), "--overlay", str(changes), str(work), str(root)]


def find_bubblewrap(store: Store) -> Bubblewrap:
    """Raises `WorkspaceError` if it is missing, or cannot make a sandbox here."""
    program = shutil.which("bwrap")
    if program is None:
        raise WorkspaceError(f"The program bwrap is not on PATH. {_ADVICE}")
    tried = subprocess.run([*_confined(program), "/bin/sh", "-c", ":"], capture_output=True, env={})
    if tried.returncode:
        said = " ".join(tried.stderr.decode(errors="replace").split())[:200]
        raise WorkspaceError(f"bubblewrap cannot run here ({said}). {_ADVICE}")
    return Bubblewrap(program, _can_overlay(program, store))


def _can_overlay(program: str, store: Store) -> bool:
    """Try both of the marks that a working copy depends on."""
    with store.scratch() as folder, suppress(OSError):
        for name in ("base/renewed", "base/gone", "changes"):
            (folder / name).mkdir(parents=True)
        os.mknod(folder / "changes/gone", stat.S_IFCHR, 0)
        files = overlay(folder / "base", folder / "changes", folder / "work", Path("/files"))
        script = "cd /files && test ! -e gone && rmdir renewed && mkdir renewed"
        tried = subprocess.run(
            [*_confined(program), *files, "/bin/sh", "-c", script], capture_output=True, env={}
        )
        return not tried.returncode and os.getxattr(folder / "changes/renewed", "user.overlay.opaque") == b"y"
    return False
