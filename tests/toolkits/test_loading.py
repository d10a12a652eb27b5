import subprocess
import sys

import pytest

from espy.errors import MissingExtraError
from espy.toolkits import MCP, WebPage, load_tools


def test_it_knows_langchains_names_and_ignores_its_llm():
    tools = load_tools(
        ["llm-math", "serpapi", "wikipedia", "calculator"], llm=object(), serpapi_api_key="test-key"
    )
    assert [each.name for each in tools] == ["Calculator", "Search", "wikipedia"]


def test_files_is_the_current_folder_and_every_tool_only_reads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").touch()
    tools = load_tools(["files", "webpage", "wikipedia", "calculator", "serpapi"], api_key="test-key")
    assert tools[0]() == "a.txt (0 bytes)"
    assert all(each.repeatable and each.description and each.args for each in tools)


def test_an_unknown_name_or_option_is_an_error():
    with pytest.raises(ValueError, match=r"'wiki'.*wikipedia"):
        load_tools("wiki")
    with pytest.raises(TypeError, match="langauge"):
        load_tools("wikipedia", langauge="de")


def test_importing_loads_no_extra():
    code = (
        "from espy.toolkits import *; import sys; print({'mcp', 'trafilatura', 'openai'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize(("module", "make"), [("trafilatura", WebPage), ("mcp", lambda: MCP("server"))])
def test_a_missing_extra_names_the_install_command(monkeypatch, module, make):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MissingExtraError, match="pip install"):
        make()
