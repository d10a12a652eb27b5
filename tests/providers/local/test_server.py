import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import httpx
import pytest

from espy.errors import MissingExtraError, ProviderError
from espy.providers.local import embed, serve, server
from tests.providers.local.tiny import post, program, serve_once

posix = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
SERVE = "print(*anyio.run(serve, sys.argv[1]), flush=True)\n"


def answers(served):
    try:
        return post(served, "/tokenize", content="ab").json() == {"tokens": [256]}
    except httpx.TransportError:
        return False


def stops(served):
    deadline = time.monotonic() + 20
    while answers(served) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not answers(served)


def test_tasks_loops_and_threads_share_one_server_that_needs_its_key(folder):
    async def many():
        return await anyio.gather(*(serve(str(folder)) for _ in range(5)))

    with ThreadPoolExecutor() as pool:
        runs = pool.map(lambda backend: anyio.run(many, backend=backend), ["asyncio", "trio"] * 2)
        (served,) = {each for run in runs for each in run}
    assert served[0].startswith("http://127.0.0.1:")
    assert answers(served)
    assert post((served[0], "wrong"), "/tokenize", content="ab").status_code == 401


async def test_a_cancelled_wait_leaves_the_model_to_the_next_caller(folder):
    with anyio.move_on_after(0.01) as scope:
        await serve(str(folder))
    assert scope.cancelled_caught
    assert answers(await serve(str(folder)))


def test_a_dead_server_is_started_again(folder):
    first = anyio.run(serve, str(folder))
    process = server._children[str(folder)].process
    process.kill()
    process.wait()
    second = anyio.run(serve, str(folder))
    assert second != first
    assert answers(second)


@pytest.mark.parametrize("slots", ["1", "3"])
def test_requests_that_each_fill_the_context_all_succeed(folder, monkeypatch, slots):
    monkeypatch.setenv("ESPY_LOCAL_CONTEXT", "512")
    monkeypatch.setenv("ESPY_LOCAL_SLOTS", slots)
    served = anyio.run(serve, str(folder))

    def complete(prompt):
        return post(served, "/completion", prompt=prompt, n_predict=20, grammar='root ::= "x"{30}')

    with ThreadPoolExecutor(25) as pool:
        replies = list(pool.map(complete, [f"{index} " + "x" * 450 for index in range(25)]))
    assert [reply.json()["content"] for reply in replies] == ["x" * 20] * 25
    assert complete("x" * 600).json()["error"]["type"] == "exceed_context_size_error"


def test_a_program_exits_without_a_warning(folder):
    assert "Warning" not in serve_once(folder)


@posix
def test_the_server_survives_a_handled_ctrl_c_and_dies_with_a_killed_parent(folder):
    code = "import signal\nsignal.signal(signal.SIGINT, lambda *_: print('handled', flush=True))\n"
    with program(code + SERVE + "sys.stdin.read()", folder, start_new_session=True) as parent:
        served = parent.stdout.readline().split()
        os.killpg(parent.pid, signal.SIGINT)
        assert parent.stdout.readline() == "handled\n"
        assert answers(served)
        parent.kill()
        assert stops(served)


@posix
def test_a_forked_worker_neither_stops_the_server_nor_keeps_it_alive(folder):
    forks = (
        "import os\n"
        "if not os.fork(): sys.exit()\n"
        "os.wait()\n"
        "if not os.fork(): print('forked', flush=True)\n"
        "sys.stdin.read()"
    )
    with program(SERVE + forks, folder) as parent:
        served = parent.stdout.readline().split()
        assert parent.stdout.readline() == "forked\n"
        assert answers(served)
        parent.kill()
        assert stops(served)


@pytest.mark.parametrize("value", ["0", "-1", "many", "1.5"])
async def test_a_bad_setting_is_named(extra, monkeypatch, value):
    monkeypatch.setenv("ESPY_LOCAL_CONTEXT", value)
    with pytest.raises(ValueError, match="ESPY_LOCAL_CONTEXT must be a whole number"):
        await serve("unused")


async def test_a_missing_extra_gives_the_command_that_installs_it(monkeypatch):
    for module in ("xllamacpp", "onnxruntime"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MissingExtraError, match=r"pip install.*local"):
        await serve("unused")
    with pytest.raises(MissingExtraError, match=r"pip install.*local"):
        await embed("unused", ["text"])


async def test_a_folder_without_an_embedding_model_says_what_it_needs(extra, tmp_path):
    with pytest.raises(ProviderError, match=r"needs tokenizer\.json and onnx/model\.onnx"):
        await embed(str(tmp_path), ["text"])


def test_importing_the_provider_loads_no_extra():
    heavy = {"numpy", "gguf", "xllamacpp", "onnxruntime", "tokenizers", "huggingface_hub"}
    with program("print(*sys.modules)") as process:
        loaded = set(process.communicate()[0].split())
    assert "espy.providers.local" in loaded
    assert not loaded & heavy
