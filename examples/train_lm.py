"""Trains a byte-level transformer twice, in bf16 and in FP8, and compares loss and speed.

Both runs start from the same weights and see the same batches. They differ only in the function
that multiplies by the blocks' weights. Sizes that are not given are chosen to suit the device.

    python examples/train_lm.py
    python examples/train_lm.py --text book.txt notes/ --steps 1000
"""

import argparse
import dataclasses
import functools
import sys
from pathlib import Path

import jax
from lm.batches import cut_batches
from lm.model import Model, bf16_linear, init_params
from lm.presets import Sizes, choose_attention, choose_head_dim, choose_sizes
from lm.report import check_plot_path, plot_losses, summarize
from lm.text import Corpus, read_paths, read_standard_library
from lm.training import train

import jaxbf16


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--text",
        type=Path,
        nargs="+",
        action="extend",
        metavar="PATH",
        help="files or folders to train on (default: Python's standard library)",
    )
    parser.add_argument(
        "--plot",
        type=Path,
        default="train_lm.png",
        metavar="PATH",
        help="where to save the loss curves (default: %(default)s)",
    )
    parser.add_argument(
        "--wgrad",
        choices=["vector", "tile", "bf16"],
        default="vector",
        help="how the FP8 run computes weight gradients (default: %(default)s)",
    )
    parser.add_argument("--seed", type=int, default=0, help="of the weights and the batches")
    sizes = parser.add_argument_group("sizes (default: chosen for the device)")
    sizes.add_argument("--steps", type=int, help="optimizer steps in each run")
    sizes.add_argument("--width", type=int, help="the model's width")
    sizes.add_argument("--layers", type=int, help="transformer blocks")
    sizes.add_argument("--batch", type=int, help="sequences in a step")
    sizes.add_argument("--seq-len", type=int, help="bytes in a sequence")
    return parser.parse_args(argv)


def override(preset: Sizes, arguments: argparse.Namespace) -> Sizes:
    given = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(preset)}
    return dataclasses.replace(preset, **{name: n for name, n in given.items() if n is not None})


def describe(corpus: Corpus, model: Model, sizes: Sizes) -> str:
    shapes = jax.eval_shape(lambda: init_params(jax.random.key(0), model))
    parameters = sum(leaf.size for leaf in jax.tree.leaves(shapes))
    skipped = f"; skipped as hidden or not text: {corpus.skipped}" if corpus.skipped else ""
    return (
        f"Text:   {corpus.name}, {len(corpus.text):,} bytes (files: {corpus.files}{skipped})\n"
        f"Model:  width {model.width}, depth {model.layers}, {parameters:,} parameters\n"
        f"Steps:  {sizes.steps} of {sizes.batch} x {sizes.seq_len} tokens"
    )


def main(argv: list[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    device = jax.devices()[0]
    capabilities = jaxbf16.capabilities(device)
    try:
        if not 0 <= arguments.seed < 2**32:
            raise ValueError(f"--seed must be from 0 to 2**32 - 1, but is {arguments.seed}")
        sizes = override(choose_sizes(device, fast_fp8=capabilities.fp8_gemm), arguments)
        model = Model(sizes.width, sizes.layers, choose_head_dim(device), choose_attention(device))
        check_plot_path(arguments.plot)
        corpus = read_paths(arguments.text) if arguments.text else read_standard_library()
        batches = cut_batches(
            corpus.text, batch=sizes.batch, seq_len=sizes.seq_len, seed=arguments.seed
        )
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")

    print(f"Device: {device.device_kind}")
    if not capabilities.fp8_gemm:
        print(f"        FP8 is emulated here, so it is slower than bf16: {capabilities.why}")
    print(describe(corpus, model, sizes))
    if (passes := sizes.steps / len(batches.training)) > 1:
        print(f"        The text is seen {passes:.1f} times, so go by the held-out loss.")
    print(flush=True)

    fp8_linear = functools.partial(jaxbf16.matmul, recipe=jaxbf16.Recipe(wgrad=arguments.wgrad))
    runs = [
        train("bf16", bf16_linear, model, batches, steps=sizes.steps, seed=arguments.seed),
        train("FP8", fp8_linear, model, batches, steps=sizes.steps, seed=arguments.seed),
    ]

    print(f"\n{summarize(runs)}\n")
    title = f"{corpus.name}\nwidth {model.width}, depth {model.layers}, on {device.device_kind}"
    plot_losses(runs, title).savefig(arguments.plot)
    print(f"Saved the loss curves to {arguments.plot}")


if __name__ == "__main__":
    main()
