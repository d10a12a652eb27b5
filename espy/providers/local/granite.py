"""Converts a dense Granite 4.0 model from safetensors to an 8-bit GGUF file, without torch."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf.utility import LocalTensor, SafetensorsLocal
from huggingface_hub.utils.tqdm import tqdm
from numpy.typing import NDArray

_Q8 = gguf.GGMLQuantizationType.Q8_0
_DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


def is_supported(config: dict[str, Any]) -> bool:
    """Whether this is a dense Granite 4.0 model. Its `model_type` is the same as that of the hybrid ones."""
    return (
        config.get("model_type") == "granitemoehybrid"
        and set(config.get("layer_types") or ()) == {"attention"}
        and config.get("position_embedding_type") == "rope"
        and not any(config.get(key) for key in ("num_local_experts", "rope_scaling", "attention_bias"))
    )


def convert(config: dict[str, Any], folder: Path, weights: list[Path], target: Path) -> None:
    """Write the model to `target`. `folder` holds its tokenizer and chat template."""
    writer = gguf.GGUFWriter(target, "granite", use_temp_file=True)
    _add_shape(writer, config)
    _add_vocabulary(writer, folder, config["vocab_size"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GRANITE, config["num_hidden_layers"])
    tensors = [item for path in weights for item in SafetensorsLocal(path).tensors.items()]
    for stored_name, tensor in tqdm(tensors, "Converting", disable=None):  # type: ignore[no-untyped-call]
        for name, values in _rearrange(stored_name, _read(tensor), config):
            known = names.get_name(name, try_suffixes=(".weight",))
            if known is None:
                raise ValueError(f"Its tensor {name} is not part of a Granite model.")
            if values.ndim == 1:
                writer.add_tensor(known, _floats(values))
            else:
                # Convert a few rows at a time. All at once, the embeddings would take a gigabyte of memory.
                blocks = [
                    gguf.quantize(_floats(values[i : i + 512]), _Q8) for i in range(0, len(values), 512)
                ]
                writer.add_tensor(known, np.concatenate(blocks), raw_dtype=_Q8)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_shape(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["shared_intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base((config.get("rope_parameters") or config)["rope_theta"])
    writer.add_attention_scale(config["attention_multiplier"])
    writer.add_embedding_scale(config["embedding_multiplier"])
    writer.add_residual_scale(config["residual_multiplier"])
    writer.add_logit_scale(config["logits_scaling"])


def _add_vocabulary(writer: gguf.GGUFWriter, folder: Path, size: int) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    tokens = [(f"[PAD{index}]", gguf.TokenType.UNUSED) for index in range(size)]
    for text, index in tokenizer["model"]["vocab"].items():
        tokens[index] = text, gguf.TokenType.NORMAL
    for added in tokenizer["added_tokens"]:
        # llama.cpp drops control tokens from a reply, so a token such as <tool_call> must not be one.
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        tokens[added["id"]] = added["content"], kind
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("dbrx")  # llama.cpp's name for the pattern that Granite splits words by.
    writer.add_token_list([text for text, _ in tokens])
    writer.add_token_types([kind for _, kind in tokens])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)


def _read(tensor: LocalTensor) -> NDArray[Any]:
    if tensor.dtype not in _DTYPES:
        raise ValueError(f"Its weights are {tensor.dtype}; espy converts {', '.join(_DTYPES)}.")
    return tensor.mmap_bytes().view(_DTYPES[tensor.dtype]).reshape(tensor.shape)


def _floats(values: NDArray[Any]) -> NDArray[np.float32]:
    if values.dtype == np.uint16:  # numpy has no bfloat16, which is the upper half of a float32.
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32)


def _rearrange(name: str, values: NDArray[Any], config: dict[str, Any]) -> Iterator[tuple[str, NDArray[Any]]]:
    """The tensor as llama.cpp lays it out, under the names that a Llama model would use."""
    if "shared_mlp.input_linear" in name:
        for part, half in zip(("mlp.gate_proj", "mlp.up_proj"), np.split(values, 2), strict=True):
            yield name.replace("shared_mlp.input_linear", part), half
    elif "q_proj" in name or "k_proj" in name:
        # llama.cpp rotates neighbouring rows of a head together; transformers pairs its two halves.
        heads = config["num_attention_heads" if "q_proj" in name else "num_key_value_heads"]
        yield name, values.reshape(heads, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
    else:
        yield name.replace("shared_mlp.output_linear", "mlp.down_proj"), values
