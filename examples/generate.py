"""Generates text with a Llama-family model in bf16 and in FP8, and compares perplexities.

An FP8 checkpoint runs as it is, and is dequantized for the bf16 run. A wide checkpoint is quantized
as it loads. Llama, Mistral, Qwen2 and Qwen3 models are supported.

    python examples/generate.py
    python examples/generate.py HuggingFaceTB/SmolLM2-135M-Instruct --prompt "What is a GPU?"
    python examples/generate.py models/my-fp8-model --precision fp8 --text book.txt
"""

import argparse
import re
import sys
from pathlib import Path
from pydoc_data.topics import topics

import charset_normalizer
from inference.architecture import read_architecture
from inference.source import (
    Tokenizer,
    encode_prompt,
    find_folder,
    read_settings,
    read_stop_tokens,
    read_tokenizer,
    stream_text,
)
from inference.tasks import generate, perplexity
from inference.weights import load_params

import jaxbf16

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
    add("--prompt", default="Why is the sky blue?")
    add("--no-chat", action="store_true", help="continue the prompt, without the chat template")
    add("--new-tokens", type=int, default=32, help="the most to generate; 0 for none")
    add("--temperature", type=float, default=0.0, help="0 takes the likeliest token")
    add("--seed", type=int, default=0)
    add("--text", type=Path, help="a file to score; by default, Python's language reference")
    add("--score-tokens", type=int, default=2048, help="the most to score; 0 for none")
    add("--context", type=int, default=512, help="the tokens in each scored window")
    arguments = parser.parse_args(argv)
    for name, least in [("new_tokens", 0), ("temperature", 0), ("score_tokens", 0), ("context", 1)]:
        if not getattr(arguments, name) >= least:
            parser.error(f"--{name.replace('_', '-')} must be at least {least}")
    return arguments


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
    folder = find_folder(arguments.model)
    model = read_architecture(read_settings(folder / "config.json"))
    tokenizer = read_tokenizer(folder)
    prompt = encode_prompt(folder, tokenizer, arguments.prompt, chat=not arguments.no_chat)
    scored = tokens_to_score(arguments.text, tokenizer, arguments.score_tokens)
    if not prompt:
        raise ValueError("the prompt is empty")
    if (largest := max(prompt + scored)) >= model.vocabulary:
        raise ValueError(f"the tokenizer gave {largest}, but vocab_size is {model.vocabulary}")
    model.check_length(len(prompt) + arguments.new_tokens)
    context = min(arguments.context, model.max_length)

    if arguments.precision != "bf16" and not (found := jaxbf16.capabilities()).fp8_gemm:
        print(f"FP8 is emulated here, and is much slower than bf16: {found.why}", file=sys.stderr)

    perplexities = {}
    for precision in ["bf16", "fp8"] if arguments.precision == "both" else [arguments.precision]:
        print(f"--- {precision}", flush=True)
        params = load_params(folder, model, fp8=precision == "fp8")
        tokens = generate(
            model,
            params,
            prompt,
            arguments.new_tokens,
            stop=read_stop_tokens(folder),
            temperature=arguments.temperature,
            seed=arguments.seed,
        )
        for text in stream_text(tokenizer, tokens):
            print(text, end="", flush=True)
        print()
        if arguments.score_tokens:
            perplexities[precision] = perplexity(model, params, scored, context)
            print(
                f"perplexity {perplexities[precision]:.3f} on {len(scored) - 1} tokens, "
                f"in windows of {context}"
            )
        del params, tokens  # the device need not hold both models
    if len(perplexities) == 2:
        print(f"\nfp8 against bf16: {perplexities['fp8'] / perplexities['bf16'] - 1:+.2%}")


def main(argv: list[str] | None = None) -> None:
    try:
        run(parse_arguments(argv))
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
