import json
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from espy._values.usage import REFUSED
from espy.errors import ProviderError
from espy.providers.local import serve
from tests.providers.local.tiny import CONFIG, serve_once


def refusal(name):
    with pytest.raises(ProviderError) as caught:
        anyio.run(serve, str(name))
    assert (caught.value.usage, caught.value.retryable) == (REFUSED, False)
    return str(caught.value)


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def gguf(folder, tmp_path):
    from espy.providers.local.granite import convert

    convert(CONFIG, folder, [folder / "model.safetensors"], tmp_path / "converted.gguf")
    return (tmp_path / "converted.gguf").read_bytes()


@pytest.mark.parametrize("name", ["granite", "models/missing.gguf", "./a/b"])
def test_a_name_that_means_nothing_is_refused_without_asking_the_hub(hub, name):
    assert "no such file or folder" in refusal(name)
    assert hub.requests == []


def test_an_unknown_repository_is_named(hub, cache):
    assert "repository acme/absent failed" in refusal("acme/absent")


def test_a_broken_file_says_why_and_loads_once_mended(gguf, tmp_path):
    path = tmp_path / "model.gguf"
    path.write_text("<html>Please sign in</html>")
    assert "invalid magic" in refusal(path)
    path.write_bytes(gguf[:-2000])
    assert "corrupted or incomplete" in refusal(path)
    path.write_bytes(gguf)
    assert anyio.run(serve, str(path))[0].endswith("/v1")


def test_programs_that_start_together_convert_once_and_leave_the_folder_alone(folder, cache):
    before = files_of(folder)
    with ThreadPoolExecutor() as pool:
        errors = "".join(pool.map(serve_once, [folder] * 2))
    assert errors.count("preparing") == 1
    assert files_of(folder) == before
    (folder / "config.json").write_text(json.dumps({**CONFIG, "logits_scaling": 20}))
    assert "preparing" in serve_once(folder)


def test_a_failed_conversion_leaves_no_model_behind(folder, cache):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert "damaged" in refusal(folder)
    assert not list(cache.glob("*.gguf"))


def test_a_repository_is_converted_once_and_then_needs_no_network(hub, folder):
    hub.files.update(files_of(folder))
    assert "preparing acme/tiny" in serve_once("acme/tiny")
    hub.requests.clear()
    assert serve_once("acme/tiny") == ""
    assert hub.requests == []


@pytest.mark.parametrize(
    ("name", "taken"), [("acme/tiny", "t-Q4_K_M.gguf"), ("acme/tiny/big/t-F16.gguf", "big/t-F16.gguf")]
)
def test_only_one_ready_gguf_is_downloaded_and_only_once(hub, folder, gguf, name, taken):
    others = dict.fromkeys(["mmproj-Q4_K_M.gguf", "t-Q2_K.gguf", "t-Q4_K_M.gguf", "t-Q8_0.gguf"], b"")
    hub.files.update({**files_of(folder), **others, taken: gguf})
    serve_once(name)
    assert {path for path in hub.requests if "/resolve/" in path} == {f"/acme/tiny/resolve/main/{taken}"}
    hub.requests.clear()
    serve_once(name)
    assert hub.requests == []


def test_every_part_of_a_split_gguf_is_downloaded(hub, cache):
    parts = ["t-00001-of-00002.gguf", "t-00002-of-00002.gguf"]
    hub.files.update(dict.fromkeys(parts, b"not a model"))
    assert parts[0] in refusal("acme/tiny")
    assert f"/acme/tiny/resolve/main/{parts[1]}" in hub.requests


@pytest.mark.parametrize("change", [{"model_type": "llama"}, {"layer_types": ["mamba", "attention"]}])
def test_another_architecture_is_refused_before_its_weights_are_downloaded(hub, folder, change):
    hub.files.update({**files_of(folder), "config.json": json.dumps({**CONFIG, **change}).encode()})
    assert "Name a GGUF build" in refusal("acme/tiny")
    assert not [path for path in hub.requests if "safetensors" in path]
