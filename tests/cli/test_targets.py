import json
import sys

import pytest

from espy.cli.targets import load_object


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in ("jobs", "beside"):
        sys.modules.pop(name, None)


def test_a_file_runs_once_and_imports_its_neighbours(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/beside.py").write_text("runs = []")
    (tmp_path / "sub/jobs.py").write_text("import beside\nbeside.runs.append(1)\nclass Job:\n    size = 3")

    assert load_object("sub/jobs.py:Job.size") == 3
    assert load_object(f"{tmp_path}/sub/jobs.py:Job").size == 3
    assert load_object("sub/beside.py:runs") == [1]


def test_a_file_named_like_a_module_does_not_replace_it(tmp_path):
    (tmp_path / "json.py").write_text("mine = 1")

    assert load_object("json.py:mine") == 1
    assert sys.modules["json"] is json


def test_a_file_saved_on_windows_loads(tmp_path):
    (tmp_path / "jobs.py").write_bytes("\ufeffname = 'é'\r\n".encode())

    assert load_object("jobs.py:name") == "é"


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("", "jobs.py", "file.py:name"),
        ("", "jobs.py:", "file.py:name"),
        ("", "gone.py:x", "no file gone.py"),
        ("summarize = other = 1", "jobs.py:sumarise", "nearest is 'summarize'"),
        ("\nimport not_installed", "jobs.py:x", "at line 2: ModuleNotFoundError.*not_installed"),
        ("def (", "jobs.py:x", "SyntaxError.*line 1"),
        ("raise SystemExit(0)", "jobs.py:x", "failed to load at line 1: SystemExit"),
    ],
)
def test_a_bad_target_is_explained(tmp_path, source, target, message):
    (tmp_path / "jobs.py").write_text(source)

    with pytest.raises(ValueError, match=message):
        load_object(target)
