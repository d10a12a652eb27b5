import subprocess
import sys


def test_building_an_agent_loads_nothing_heavy():
    heavy = {
        "openai",
        "anthropic",
        "httpx",
        "httpx2",
        "pydantic",
        "genai_prices",
        "rich",
        "numpy",
        "mcp",
        "trio",
        # What the extras install.
        *("bs4", "lxml", "openpyxl", "pypdfium2", "pptx"),
        *("gguf", "huggingface_hub", "onnxruntime", "tokenizers", "xllamacpp"),
        *("opentelemetry", "psycopg", "starlette", "uvicorn", "temporalio", "gepa", "trafilatura"),
    }
    program = (
        "import sys, espy, espy.flows, espy.memory, espy.observe, espy.testing, espy.toolkits\n"
        "espy.Agent(None, 'anthropic:x', tools=[len], budget=espy.Budget(usd=1)).fork()\n"
        "print(*sys.modules)"
    )
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert heavy & set(loaded.stdout.split()) == set()
