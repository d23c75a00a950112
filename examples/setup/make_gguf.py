"""Downloads SmolLM2-135M-Instruct and writes it to a folder as chat.gguf and embed.gguf, without PyTorch."""

import argparse
import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"

Tensor = NDArray[np.float32]


def fetch(name: str) -> Path:
    return Path(hf_hub_download(REPOSITORY, name))


def fetch_json(name: str) -> Any:
    return json.loads(fetch(name).read_text(encoding="utf-8"))


def read_safetensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    """NumPy has no bfloat16, which is the upper half of a float32."""
    raw = np.memmap(path, np.uint8, "r")
    (header_size,) = struct.unpack("<Q", raw[:8].tobytes())
    header, data = json.loads(raw[8 : 8 + header_size].tobytes()), raw[8 + header_size :]
    header.pop("__metadata__", None)
    for name, entry in header.items():
        if entry["dtype"] != "BF16":
            raise SystemExit(f"{name} in {path} is {entry['dtype']}, and only BF16 is supported")
        start, end = entry["data_offsets"]
        widened = data[start:end].view(np.uint16).astype(np.uint32) << 16
        yield name, widened.view(np.float32).reshape(entry["shape"])


def interleave_rotary_pairs(weights: Tensor, heads: int) -> Tensor:
    """Hugging Face rotates the two halves of a head against each other, and llama.cpp rotates neighbours."""
    return weights.reshape(heads, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)


def add_architecture(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_name(REPOSITORY.partition("/")[2])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])


def add_tokenizer(writer: gguf.GGUFWriter, config: Any, tokenizer: Any, chat_template: str) -> None:
    ids = tokenizer["model"]["vocab"]
    tokens = sorted(ids, key=ids.get)
    special = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges(
        [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_pad_token_id(config["pad_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(chat_template)


def add_weights(writers: list[gguf.GGUFWriter], config: Any, path: Path) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weights in read_safetensors(path):
        if "q_proj" in name:
            weights = interleave_rotary_pairs(weights, config["num_attention_heads"])
        elif "k_proj" in name:
            weights = interleave_rotary_pairs(weights, config["num_key_value_heads"])
        gguf_name = names.get_name(name, try_suffixes=(".weight",))
        if gguf_name is None:
            raise SystemExit(f"{name} in {path} is not a tensor of the Llama architecture")
        kind = gguf.GGMLQuantizationType.F32 if weights.ndim == 1 else gguf.GGMLQuantizationType.Q8_0
        quantized = gguf.quantize(np.asarray(weights), kind)
        for writer in writers:
            writer.add_tensor(gguf_name, quantized, raw_dtype=kind)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)

    config, tokenizer = fetch_json("config.json"), fetch_json("tokenizer.json")
    chat_template = fetch_json("tokenizer_config.json")["chat_template"]
    chat, embed = (gguf.GGUFWriter(folder / name, "llama") for name in ("chat.gguf", "embed.gguf"))
    for writer in (chat, embed):
        add_architecture(writer, config)
        add_tokenizer(writer, config, tokenizer, chat_template)
    # Ollama serves embeddings only from a model that declares a pooling type.
    embed.add_pooling_type(gguf.PoolingType.MEAN)
    add_weights([chat, embed], config, fetch("model.safetensors"))
    for writer in (chat, embed):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


if __name__ == "__main__":
    main()
