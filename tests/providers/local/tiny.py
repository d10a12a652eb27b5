"""A Granite model small enough to convert and load in a moment. It writes nonsense."""

import json
import subprocess
import sys
from pathlib import Path

import httpx

ROOT = Path(__file__).parents[3]
CONFIG = {
    "model_type": "granitemoehybrid",
    "layer_types": ["attention"],
    "position_embedding_type": "rope",
    "num_hidden_layers": 1,
    "max_position_embeddings": 4096,
    "hidden_size": 64,
    "shared_intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000,
    "attention_multiplier": 0.1,
    "embedding_multiplier": 1,
    "residual_multiplier": 1,
    "logits_scaling": 1,
    "vocab_size": 258,
    "bos_token_id": 257,
    "eos_token_id": 257,
}
SHAPES = {
    "embed_tokens": (258, 64),
    "norm": (64,),
    "layers.0.input_layernorm": (64,),
    "layers.0.post_attention_layernorm": (64,),
    "layers.0.self_attn.q_proj": (64, 64),
    "layers.0.self_attn.k_proj": (32, 64),
    "layers.0.self_attn.v_proj": (32, 64),
    "layers.0.self_attn.o_proj": (64, 64),
    "layers.0.shared_mlp.input_linear": (64, 64),
    "layers.0.shared_mlp.output_linear": (64, 32),
}


def write_granite(folder):
    import numpy as np

    folder.mkdir()
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = [*map(chr, printable), *map(chr, range(256, 512 - len(printable))), "ab"]
    tokenizer = {
        "model": {"vocab": {token: index for index, token in enumerate(tokens)}, "merges": [["a", "b"]]},
        "added_tokens": [{"id": 257, "content": "<|end_of_text|>", "special": True}],
    }
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    random, header, data = np.random.default_rng(0), {}, b""
    for name, shape in SHAPES.items():
        values = random.normal(0, 0.1, shape).astype("<f4").tobytes()
        offsets = [len(data), len(data) + len(values)]
        header[f"model.{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
        data += values
    head = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(head).to_bytes(8, "little") + head + data)
    return folder


def post(served, path, **body):
    """Call an endpoint of the server that `serve` returned."""
    url, key = served
    headers = {"Authorization": f"Bearer {key}"}
    with httpx.Client(
        trust_env=False, verify=False, timeout=60
    ) as client:  # Plain HTTP: load no certificates.
        return client.post(url.removesuffix("/v1") + path, json=body, headers=headers)


def program(code, *args, **options):
    """Start a Python program that has `anyio`, `sys` and the provider's names, with warnings shown."""
    source = f"import anyio, sys\nfrom espy.providers.local import *\n{code}"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-W", "always", "-c", source, *map(str, args)]
    return subprocess.Popen(command, text=True, cwd=ROOT, **pipes, **options)


def serve_once(name):
    """Serve a model in a program of its own, and return the program's stderr."""
    with program("anyio.run(serve, sys.argv[1])", name) as process:
        _, errors = process.communicate()
    assert process.returncode == 0, errors
    return errors
