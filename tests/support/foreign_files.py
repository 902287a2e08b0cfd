"""Checkpoints as another program would write them: from the format's description alone."""

import json
import struct

import numpy as np

CODES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e8m0fnu": "F8_E8M0",
    "uint8": "U8",
    "int8": "I8",
    "int64": "I64",
}
INDEX = "model.safetensors.index.json"


def write_file(file, tensors):
    header, data = {}, b""
    for name, x in tensors.items():
        span = [len(data), len(data) + x.nbytes]
        header[name] = {"dtype": CODES[x.dtype.name], "shape": x.shape, "data_offsets": span}
        data += x.tobytes()
    text = json.dumps(header).encode()
    file.write_bytes(struct.pack("<Q", len(text)) + text + data)


def write_folder(folder, *shards, config=None):
    folder.mkdir(exist_ok=True)
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    if len(shards) == 1:
        write_file(folder / "model.safetensors", shards[0])
        return folder
    weight_map = {}
    for number, tensors in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):06}.safetensors"
        write_file(folder / name, tensors)
        weight_map |= dict.fromkeys(tensors, name)
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    return folder


def read_file(file):
    """Each tensor's dtype code, shape and bytes."""
    content = file.read_bytes()
    (length,) = struct.unpack_from("<Q", content)
    header, data = json.loads(content[8 : 8 + length]), content[8 + length :]
    header.pop("__metadata__", None)
    return {
        name: (entry["dtype"], tuple(entry["shape"]), data[slice(*entry["data_offsets"])])
        for name, entry in header.items()
    }


def contents(folder):
    return {file.name: file.is_file() and file.read_bytes() for file in folder.iterdir()}


def write_llama(folder, rng, width=192, **settings):
    """A random model of two layers, with a tokenizer whose words are w0, w1 and so on."""
    vocabulary, hidden, head_dim = 64, 256, 32
    shapes = {"model.embed_tokens": (vocabulary, width), "model.norm": (width,)}
    for i in range(2):
        layer = {
            "input_layernorm": (width,),
            "post_attention_layernorm": (width,),
            "self_attn.q_proj": (width, width),
            "self_attn.k_proj": (2 * head_dim, width),
            "self_attn.v_proj": (2 * head_dim, width),
            "self_attn.o_proj": (width, width),
            "mlp.gate_proj": (hidden, width),
            "mlp.up_proj": (hidden, width),
            "mlp.down_proj": (width, hidden),
        }
        shapes |= {f"model.layers.{i}.{module}": shape for module, shape in layer.items()}
    tensors = {
        f"{module}.weight": rng.normal(len(shape) == 1, width**-0.5, shape).astype(np.float32)
        for module, shape in shapes.items()
    }
    config = {
        "model_type": "llama",
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_hidden_layers": 2,
        "num_attention_heads": width // head_dim,
        "num_key_value_heads": 2,
        "tie_word_embeddings": True,
    }
    write_folder(folder, tensors, config=config | settings)
    words = {f"w{i}": i for i in range(vocabulary)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": words, "unk_token": "w0"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return tensors


def write_mixture(folder, rng, hidden=128, **settings):
    """`write_llama` as a Qwen3-MoE, whose second layer has eight experts in place of its MLP."""
    width, count = 192, 8
    config = {
        "model_type": "qwen3_moe",
        "num_experts": count,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": hidden,
        "mlp_only_layers": [0],
        "norm_topk_prob": True,
    }
    dense = write_llama(folder, rng, width, **config | settings)
    shapes = {f"{i}.self_attn.{name}_norm": (32,) for i in range(2) for name in "qk"}
    shapes["1.mlp.gate"] = (count, width)
    for i in range(count):
        shapes |= {f"1.mlp.experts.{i}.{name}_proj": (hidden, width) for name in ("gate", "up")}
        shapes[f"1.mlp.experts.{i}.down_proj"] = (width, hidden)
    tensors = {name: x for name, x in dense.items() if ".1.mlp." not in name}
    for module, shape in shapes.items():
        values = rng.normal(len(shape) == 1, width**-0.5, shape)
        tensors[f"model.layers.{module}.weight"] = values.astype(np.float32)
    write_folder(folder, tensors)
    return tensors
