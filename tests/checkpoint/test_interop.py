"""Against Transformers and compressed-tensors, on small random models that they build."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from decoded import logits_of_steps
from inference.architecture import read_architecture
from inference.source import read_settings
from inference.tasks import generate
from inference.weights import load_params, stacked
from reference import assert_close
from reference import decode as decode_fp8

from jaxbf16 import Quantized, load_checkpoint
from jaxbf16.__main__ import main as command_line
from jaxbf16._checkpoint import writer

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
MOE = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 128}
MIXTURE = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
SPARSE_IN_PLACES = {"num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
NEMOTRON = {
    "layers_block_type": ["mamba", "moe"],
    "n_routed_experts": 2,
    "moe_intermediate_size": 128,
    "moe_shared_expert_intermediate_size": 128,
    "mamba_num_heads": 8,
}


def random_model(model_type="llama", **settings):
    sizes = {"vocab_size": 96, "hidden_size": 256, "intermediate_size": 384, "head_dim": 64}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(model_type, **sizes | counts | settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.normal_("norm" in name, 0.1)
        if parameter.ndim == 2:  # so that every block needs its own scale
            parameter[:128] *= 0.3
            parameter[:, :128] *= 0.4
    return model


def assert_same_weights(ours, theirs, bound):
    theirs = {name: x.detach().double().numpy() for name, x in theirs.items()}
    assert sum(isinstance(x, Quantized) for x in ours.values()) == 14
    for name, x in ours.items():
        assert_close(decode_fp8(x) if isinstance(x, Quantized) else x, theirs[name], bound)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True}),
        (
            "mistral",
            {"rope_parameters": {"rope_type": "linear", "rope_theta": 50.0, "factor": 2.0}},
        ),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3", {}),
        ("qwen3_moe", MIXTURE | {"norm_topk_prob": True}),
        ("qwen3_moe", MIXTURE | SPARSE_IN_PLACES),
    ],
)
@pytest.mark.parametrize("arrange", [stacked, lambda params: params], ids=["scanned", "unrolled"])
def test_the_example_gives_transformers_logits(tmp_path, rng, model_type, settings, arrange):
    theirs, tokens = random_model(model_type, **settings), rng.integers(96, size=(2, 40))
    theirs.save_pretrained(tmp_path, max_shard_size="2MB")
    model = read_architecture(read_settings(tmp_path / "config.json"))
    params = arrange(load_params(tmp_path, model, fp8=False, dtype=jnp.float32))
    expected = theirs(torch.tensor(tokens)).logits.numpy()
    for lengths in ([36, 29], [36]):
        found = logits_of_steps(model, params, tokens[: len(lengths)], lengths, 4)
        for ours, own in zip(found, expected, strict=False):
            assert_close(ours, own[: len(ours)], 1e-5)


@pytest.mark.parametrize("as_published", [True, False], ids=["one by one", "stacked"])
def test_a_batch_of_a_mixture_generates_what_transformers_does(tmp_path, rng, as_published):
    theirs = random_model("qwen3_moe", **MIXTURE, norm_topk_prob=True)
    theirs.save_pretrained(tmp_path, save_original_format=as_published)
    assert any("gate_up_proj" in name for name in load_checkpoint(tmp_path)) != as_published
    model = read_architecture(read_settings(tmp_path / "config.json"))
    params = load_params(tmp_path, model, fp8=False, dtype=jnp.float32)
    prompts = [rng.integers(96, size=length).tolist() for length in (9, 1, 4)]
    with jax.default_matmul_precision("highest"):
        steps = list(generate(model, params, prompts, 6))
    for i, prompt in enumerate(prompts):
        expected = theirs.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)
        np.testing.assert_array_equal([new[i] for new in steps], expected[0, len(prompt) :])


@pytest.fixture
def read_by_transformers(tmp_path, monkeypatch):
    """A model that we converted into several shards, and which Transformers then dequantized."""
    pytest.importorskip("accelerate")
    monkeypatch.setattr(writer, "MAX_SHARD_BYTES", 500_000)
    random_model().save_pretrained(tmp_path / "wide")
    assert command_line(["convert", str(tmp_path / "wide"), str(tmp_path / "ours")]) == 0
    assert len(list((tmp_path / "ours").glob("*.safetensors"))) > 1
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "ours",
        dtype=torch.float32,
        quantization_config=transformers.FineGrainedFP8Config(dequantize=True),
        output_loading_info=True,
    )
    assert not any(report.values())
    return model


def test_transformers_reads_what_we_write(tmp_path, read_by_transformers):
    assert_same_weights(load_checkpoint(tmp_path / "ours"), read_by_transformers.state_dict(), 1e-9)


@pytest.mark.parametrize(
    ("model_type", "settings", "options"),
    [
        ("qwen3_moe", MOE, []),
        ("qwen3_moe", MOE, ["--skip=experts"]),
        ("mixtral", {"num_local_experts": 2}, ["--skip=experts"]),
        ("nemotron_h", NEMOTRON, ["--skip=experts"]),
        ("qwen3_5_text", {"layer_types": ["linear_attention", "full_attention"]}, []),
        ("ctrl", {"dff": 128}, []),
        ("granitemoe", {"num_local_experts": 2}, []),  # its experts are stored stacked
    ],
)
def test_transformers_expects_fp8_just_where_we_write_it(
    tmp_path, monkeypatch, model_type, settings, options
):
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    pytest.importorskip("accelerate")
    # Without a GPU it would dequantize, and then never read the list of wide layers.
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    random_model(model_type, **settings).save_pretrained(tmp_path / "wide")
    assert command_line(["convert", str(tmp_path / "wide"), str(tmp_path / "ours"), *options]) == 0
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "ours", output_loading_info=True
    )
    assert any(x.dtype == torch.float8_e4m3fn for x in model.parameters())
    assert not any(report.values())


def test_transformers_reads_what_we_widen_as_it_reads_the_fp8(tmp_path, read_by_transformers):
    assert command_line(["convert", str(tmp_path / "ours"), str(tmp_path / "bf"), "--to=bf16"]) == 0
    widened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "bf")
    assert not hasattr(widened.config, "quantization_config")
    theirs = read_by_transformers.state_dict()
    torch.testing.assert_close(widened.state_dict(), theirs, rtol=0, atol=0)


def test_we_read_what_transformers_quantizes(tmp_path):
    """Its own entry point wants a GPU and kernels from the hub, so this calls the step within."""
    from safetensors.torch import save_file
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    model, settings = random_model(), transformers.FineGrainedFP8Config()
    quantizer, stored, decoded = FineGrainedFP8HfQuantizer(settings), {}, model.state_dict()
    for name, weight in model.state_dict().items():
        if "_proj" not in name:
            stored[name] = weight
            continue
        stored |= Fp8Quantize(quantizer).convert({name: [weight]})
        pair = {"weight": [stored[name]], "weight_scale_inv": [stored[f"{name}_scale_inv"]]}
        wide = Fp8Dequantize(quantizer).convert(pair, full_layer_name=name, model=model)
        [decoded[name]] = jax.tree.leaves(wide)  # Its versions wrap the tensor differently.
    save_file(stored, tmp_path / "model.safetensors")
    model.config.quantization_config = settings
    model.config.save_pretrained(tmp_path)
    assert_same_weights(load_checkpoint(tmp_path), decoded, 1e-7)


def test_we_read_what_compressed_tensors_writes(tmp_path):
    compressors = pytest.importorskip("compressed_tensors.compressors")
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model = random_model().to(torch.bfloat16)
    original = {name: x.clone() for name, x in model.state_dict().items()}
    recipe = QuantizationConfig(config_groups={"FP8_BLOCK": ["Linear"]}, ignore=["lm_head"])
    apply_quantization_config(model, recipe)
    for layer in (module for module in model.modules() if hasattr(module, "weight_scale")):
        blocks = layer.weight.abs().unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
        layer.weight_scale.data.copy_(blocks.amax((1, 3)) / 448)
    compressor = compressors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    ours = load_checkpoint(tmp_path)
    assert_same_weights(ours, original, 0.03)
    compressor.decompress_model(model)
    assert_same_weights(ours, model.state_dict(), 3e-3)  # they round the product to bf16
