"""Trains a byte-level transformer twice, in bf16 and in FP8, and compares loss and speed.

Both runs start from the same weights and see the same batches. They differ only in the function
that multiplies by the blocks' weights. Sizes that are not given are chosen to suit the device.

    python examples/train_lm.py
    python examples/train_lm.py --text book.txt notes/ --steps 1000
    python examples/train_lm.py --experts
    python examples/train_lm.py --monitor
    python examples/train_lm.py --mesh 2x2

For several processes, start this in each, with its own --process-id. Processes that share a host
need their own GPUs, through CUDA_VISIBLE_DEVICES.

    python examples/train_lm.py --mesh 2x2 --coordinator HOST:PORT --processes 4 --process-id 0
"""

import argparse
import dataclasses
import functools
import sys
from pathlib import Path

import jax
from jax.sharding import Mesh
from lm.batches import Batches, cut_batches
from lm.cluster import check_processes_agree, join_cluster
from lm.health import summarize_health
from lm.mesh import AUTOMATIC, Shards, choose_shards, make_mesh, parse_mesh, simulate_cpu_devices
from lm.model import BF16_LAYERS, Model, count_parameters, fp8_layers
from lm.presets import (
    Sizes,
    check_divisible,
    check_microbatches,
    choose_attention,
    choose_experts,
    choose_head_dim,
    choose_sizes,
    fit_to_mesh,
)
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
    parser.add_argument(
        "--experts",
        type=int,
        nargs="?",
        default=0,
        metavar="N",
        help="give each block N experts, of which a token takes an eighth, but from 2 to 8 "
        "(without N: 64 on an H100, 16 on a CPU)",
    )
    parser.add_argument(
        "--microbatches",
        type=int,
        default=1,
        metavar="N",
        help="add up the gradients of N parts of each batch (default: %(default)s)",
    )
    parser.add_argument(
        "--monitor",
        action="store_true",
        help="measure each FP8 operand at each step, which takes time, and show the worst",
    )
    parser.add_argument("--seed", type=int, default=0, help="of the weights and the batches")
    sizes = parser.add_argument_group("sizes (default: chosen for the device and the mesh)")
    sizes.add_argument("--steps", type=int, help="optimizer steps in each run")
    sizes.add_argument("--width", type=int, help="the model's width")
    sizes.add_argument("--layers", type=int, help="transformer blocks")
    sizes.add_argument("--batch", type=int, help="sequences in a step")
    sizes.add_argument("--seq-len", type=int, help="bytes in a sequence")
    parallel = parser.add_argument_group("several devices")
    parallel.add_argument(
        "--mesh",
        nargs="?",
        const=AUTOMATIC,
        metavar="FSDPxTENSOR",
        help="shard the batch, weights and optimizer FSDP ways, and the heads and hidden units "
        "TENSOR ways (without sizes: chosen for the devices); a CPU simulates the devices",
    )
    parallel.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    parallel.add_argument("--processes", type=int, metavar="N", help="how many; implies --mesh")
    parallel.add_argument("--process-id", type=int, metavar="I", help="this one, from 0 to N - 1")
    return parser.parse_args(argv)


def start_devices(arguments: argparse.Namespace) -> Mesh:
    shards = None if arguments.mesh is None else parse_mesh(arguments.mesh)
    if arguments.mesh and arguments.processes in (None, 1):
        simulate_cpu_devices(shards)
    join_cluster(arguments.coordinator, arguments.processes, arguments.process_id)
    devices = jax.devices() if arguments.mesh or arguments.processes else jax.devices()[:1]
    return make_mesh(shards or choose_shards(len(devices)), devices)


def override(preset: Sizes, arguments: argparse.Namespace) -> Sizes:
    given = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(preset)}
    return dataclasses.replace(preset, **{name: n for name, n in given.items() if n is not None})


def describe_devices(shards: Shards) -> str:
    lines = [f"Device: {jax.local_devices()[0].device_kind}"]
    if not (capabilities := jaxbf16.capabilities()).fp8_gemm:
        lines.append(f"        FP8 is emulated here, so it is slower than bf16: {capabilities.why}")
    if shards.devices > 1:
        lines.append(
            f"Mesh:   {shards.fsdp} fully sharded x {shards.tensor} tensor parallel "
            f"(processes: {jax.process_count()})"
        )
    return "\n".join(lines)


def describe(corpus: Corpus, batches: Batches, model: Model, sizes: Sizes) -> str:
    parameters = count_parameters(model)
    skipped = f"; skipped as hidden or not text: {corpus.skipped}" if corpus.skipped else ""
    experts = ""
    if model.experts:
        experts = f"{model.experts} experts of width {model.hidden} ({model.chosen} chosen), "
    repeats = ""
    if (passes := sizes.steps / len(batches.training)) > 1:
        repeats = f"\n        The text is seen {passes:.1f} times, so go by the held-out loss."
    return (
        f"Text:   {corpus.name}, {len(corpus.text):,} bytes (files: {corpus.files}{skipped})\n"
        f"Model:  width {model.width}, depth {model.layers}, {experts}{parameters:,} parameters\n"
        f"Steps:  {sizes.steps} of {sizes.batch} x {sizes.seq_len} tokens{repeats}"
    )


def main(argv: list[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    seed, reports = arguments.seed, not arguments.process_id
    try:
        # First what needs no other process: once they have met, one cannot leave alone.
        if not 0 <= seed < 2**32:
            raise ValueError(f"--seed must be from 0 to 2**32 - 1, but is {seed}")
        if reports:
            check_plot_path(arguments.plot)
        corpus = read_paths(arguments.text) if arguments.text else read_standard_library()

        mesh = start_devices(arguments)
        shards, device = Shards(*mesh.axis_sizes), jax.local_devices()[0]
        preset = choose_sizes(device, fast_fp8=jaxbf16.capabilities(device).fp8_gemm)
        sizes = override(fit_to_mesh(preset, shards), arguments)
        experts = choose_experts(device, preset) if arguments.experts is None else arguments.experts
        options = arguments.wgrad, experts, arguments.microbatches, arguments.monitor
        check_processes_agree((shards, sizes, seed, *options), corpus.text)
        model = Model(
            sizes.width,
            sizes.layers,
            choose_head_dim(device),
            choose_attention(device),
            experts,
            shards.tensor,
        )
        check_divisible(model, sizes.batch, shards)
        check_microbatches(arguments.microbatches, sizes.batch // shards.fsdp)
        batches = cut_batches(corpus.text, batch=sizes.batch, seq_len=sizes.seq_len, seed=seed)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")

    recipe = jaxbf16.Recipe(wgrad=arguments.wgrad)
    run = functools.partial(
        train,
        model=model,
        batches=batches,
        steps=sizes.steps,
        seed=seed,
        microbatches=arguments.microbatches,
    )
    with jax.set_mesh(mesh):
        if reports:
            print(describe_devices(shards))
            print(describe(corpus, batches, model, sizes), end="\n\n", flush=True)
        runs = [
            run("bf16", BF16_LAYERS),
            run("FP8", fp8_layers(recipe), monitor=arguments.monitor),
        ]

    if reports:
        print(f"\n{summarize(runs)}\n")
        if health := runs[1].health:
            print(f"{summarize_health(health)}\n")
        title = f"{corpus.name}\nwidth {model.width}, depth {model.layers}, on {device.device_kind}"
        plot_losses(runs, title).savefig(arguments.plot)
        print(f"Saved the loss curves to {arguments.plot}")


if __name__ == "__main__":
    main()
