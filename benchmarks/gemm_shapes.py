"""The shapes of the GEMM suites, as M, N, K."""

LARGE = [  # DeepSeek-V3's layers, a square, and Llama-3-8B's MLP.
    (4096, 2112, 7168),
    (4096, 24576, 1536),
    (4096, 32768, 512),
    (4096, 7168, 16384),
    (4096, 4096, 7168),
    (4096, 7168, 2048),
    (8192, 8192, 8192),
    (8192, 14336, 4096),
    (8192, 4096, 14336),
    (14336, 4096, 8192),
]
SMALL = [(m, n, k) for m in (4, 64, 128) for _, n, k in LARGE[:6]]

# These test the rule of "auto". Neither it nor the kernel's plans were fitted to them.
OTHER_MODELS = {
    "Llama-3-70B, attention in": (1, 10240, 8192),
    "Llama-3-70B, MLP down": (24, 8192, 28672),
    "Llama-3-70B, MLP up": (2048, 28672, 8192),
    "Llama-3.2-1B, head": (8, 128256, 2048),
    "Llama-3.2-1B, MLP up": (768, 8192, 2048),
    "Qwen2.5-7B, attention in": (48, 4608, 3584),
    "Qwen2.5-7B, MLP up": (384, 18944, 3584),
    "Qwen2.5-7B, MLP down": (8192, 3584, 18944),
    "Qwen3-32B, MLP up": (96, 25600, 5120),
    "Qwen3-32B, MLP down": (512, 5120, 25600),
    "Qwen3-235B, expert up": (200, 1536, 4096),
    "Mistral-Nemo, MLP down": (256, 5120, 14336),
    "Gemma-2-27B, MLP up": (16, 36864, 4608),
    "Gemma-2-9B, MLP down": (1024, 3584, 14336),
    "Phi-3-mini, attention in": (3000, 9216, 3072),
    "Falcon-7B, MLP up": (160, 18176, 4544),
    "gpt-oss, expert down": (640, 2880, 2880),
    "GPT-2 XL, MLP up": (16384, 6400, 1600),
    "GPT-2, head": (1024, 50257, 768),
    "SmolLM2-135M, MLP up": (2048, 1536, 576),
}
