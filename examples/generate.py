"""Generates text with a Llama-family model in bf16 and in FP8, and compares perplexities.

An FP8 checkpoint runs as it is, and is dequantized for the bf16 run. A wide checkpoint is quantized
as it loads. Llama, Mistral, Qwen2, Qwen3 and Qwen3-MoE models are supported. Experts may be stored
one by one or stacked, and their router runs in float32.

Several prompts run as one batch, and none sees the others. Another batch size can round
differently, and so choose another of two tokens that are almost equally likely.

    python examples/generate.py
    python examples/generate.py Qwen/Qwen3-0.6B --prompt "What is a GPU?" --prompt "Name a bird."
    python examples/generate.py models/my-fp8-model --precision fp8 --text book.txt
    python examples/generate.py Qwen/Qwen3-30B-A3B --random-weights --precision fp8 --cached 1024
"""

import argparse
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from pydoc_data.topics import topics

import charset_normalizer
import jax
import numpy as np
from inference.architecture import Architecture, read_architecture
from inference.source import (
    Tokenizer,
    encode_prompt,
    find_folder,
    read_settings,
    read_stop_tokens,
    read_tokenizer,
    stream_text,
)
from inference.speed import Stopwatch
from inference.tasks import generate, perplexity
from inference.weights import load_params, random_params, stacked

import jaxbf16

PROMPT = "Why is the sky blue?"
PROSE_TOPICS = ("objects", "execmodel", "exceptions", "types")
# Tokens are far shorter than this, so the rest of a large file need not be encoded.
CHARACTERS_PER_TOKEN = 100


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add(
        "model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="hub name or folder"
    )
    add("--precision", choices=["bf16", "fp8", "both"], default="both")
    add("--prompt", action="append", help="give it several times for a batch")
    add("--no-chat", action="store_true", help="continue the prompt, without the chat template")
    add("--new-tokens", type=int, default=32, help="the most to generate; 0 for none")
    add("--temperature", type=float, default=0.0, help="0 takes the likeliest token")
    add("--seed", type=int, default=0, help="of the first prompt; each next one has one more")
    add("--text", type=Path, help="a file to score; by default, Python's language reference")
    add("--score-tokens", type=int, default=2048, help="the most to score; 0 for none")
    add("--context", type=int, default=512, help="the tokens in each scored window")
    add(
        "--scan",
        action=argparse.BooleanOptionalAction,
        default=jax.default_backend() == "cpu",
        help="scan the layers, which compiles sooner but runs slower; stacking them takes room for "
        "a second copy of one projection of all layers",
    )
    add("--random-weights", action="store_true", help="take only the model's sizes and tokenizer")
    add("--cached", type=int, metavar="N", help="only time decoding, after N random tokens")
    add("--batch", type=int, help="the sequences that --cached times; by default, one")
    arguments = parser.parse_args(argv)
    limits = {"new_tokens": 0, "temperature": 0, "score_tokens": 0, "context": 1}
    if arguments.cached is not None:
        if arguments.prompt or arguments.text:
            parser.error("--cached makes up its own tokens, so it takes no --prompt or --text")
        arguments.score_tokens = 0
        arguments.batch = 1 if arguments.batch is None else arguments.batch
        limits |= {"cached": 1, "batch": 1, "new_tokens": 2}
    elif arguments.batch is not None:
        parser.error("--batch goes with --cached. For a batch of texts, repeat --prompt.")
    for name, least in limits.items():
        if not getattr(arguments, name) >= least:
            parser.error(f"--{name.replace('_', '-')} must be at least {least}")
    return arguments


def read_prompts(
    arguments: argparse.Namespace, folder: Path, tokenizer: Tokenizer, model: Architecture
) -> list[list[int]]:
    if arguments.cached:
        model.check_length(arguments.cached)
        shape = (arguments.batch, arguments.cached)
        return np.random.default_rng(0).integers(model.vocabulary, size=shape).tolist()
    texts = arguments.prompt or [PROMPT]
    prompts = [encode_prompt(folder, tokenizer, text, chat=not arguments.no_chat) for text in texts]
    if [] in prompts:
        which = f"prompt {prompts.index([]) + 1}" if len(prompts) > 1 else "the prompt"
        raise ValueError(f"{which} is empty")
    return prompts


def show(tokenizer: Tokenizer, steps: Iterable[dict[int, int]], batch: int) -> None:
    """One text is printed as it comes, and several once all have ended."""
    if batch == 1:
        for text in stream_text(tokenizer, (new[0] for new in steps)):
            print(text, end="", flush=True)
        print()
        return
    steps = list(steps)
    for i in range(batch):
        tokens = (new[i] for new in steps if i in new)
        print(f"[{i + 1}] {''.join(stream_text(tokenizer, tokens))}")


def tokens_to_score(file: Path | None, tokenizer: Tokenizer, count: int) -> list[int]:
    if file is None:
        text = "\n".join(topics[name] for name in PROSE_TOPICS)
    elif (decoded := charset_normalizer.from_path(file).best()) is None:
        raise ValueError(f"{file} is not text")
    else:
        text = re.sub(r"\r\n?", "\n", str(decoded))
    tokens = tokenizer.encode(text[: CHARACTERS_PER_TOKEN * (count + 1)]).ids[: count + 1]
    if count and len(tokens) < 2:
        raise ValueError(f"{file} is too short to score: that takes two tokens")
    return tokens


def run(arguments: argparse.Namespace) -> None:
    folder = find_folder(arguments.model, weights=not arguments.random_weights)
    model = read_architecture(read_settings(folder / "config.json"))
    tokenizer = read_tokenizer(folder)
    prompts = read_prompts(arguments, folder, tokenizer, model)
    scored = tokens_to_score(arguments.text, tokenizer, arguments.score_tokens)
    if (largest := max([*map(max, prompts), *scored])) >= model.vocabulary:
        raise ValueError(f"the tokenizer gave {largest}, but vocab_size is {model.vocabulary}")
    model.check_length(max(map(len, prompts)) + arguments.new_tokens)
    context = min(arguments.context, model.max_length)

    if arguments.precision != "bf16" and not (found := jaxbf16.capabilities()).fp8_gemm:
        print(f"FP8 is emulated here, and is much slower than bf16: {found.why}", file=sys.stderr)

    perplexities = {}
    for precision in ["bf16", "fp8"] if arguments.precision == "both" else [arguments.precision]:
        print(f"--- {precision}", flush=True)
        params = (
            random_params(model, arguments.seed, fp8=precision == "fp8")
            if arguments.random_weights
            else load_params(folder, model, fp8=precision == "fp8")
        )
        params = stacked(params) if arguments.scan else params
        steps = generate(
            model,
            params,
            prompts,
            arguments.new_tokens,
            stop=() if arguments.cached else read_stop_tokens(folder),
            temperature=arguments.temperature,
            seed=arguments.seed,
        )
        stopwatch = Stopwatch()
        if arguments.cached:
            list(stopwatch.timed(steps))
        else:
            show(tokenizer, stopwatch.timed(steps), len(prompts))
        if stopwatch.steps:
            print(stopwatch)
        if arguments.score_tokens:
            perplexities[precision] = perplexity(model, params, scored, context)
            print(
                f"perplexity {perplexities[precision]:.3f} on {len(scored) - 1} tokens, "
                f"in windows of {context}"
            )
        del params, steps  # the device need not hold both models
    if len(perplexities) == 2:
        print(f"\nfp8 against bf16: {perplexities['fp8'] / perplexities['bf16'] - 1:+.2%}")


def main(argv: list[str] | None = None) -> None:
    # A 30B model in bf16 needs more than JAX's usual share of an H100.
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:  # JAX refuses to have both names set.
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")
    try:
        run(parse_arguments(argv))
    except (ValueError, OSError, jax.errors.JaxRuntimeError) as error:
        remedy = "\nTry --precision fp8, --no-scan, or fewer prompts or tokens."
        sys.exit(f"error: {error}" + remedy * ("RESOURCE_EXHAUSTED" in str(error)))


if __name__ == "__main__":
    main()
