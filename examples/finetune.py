"""Fine-tunes a Llama-family model on your text, in full or with LoRA over frozen FP8 weights.

The model goes to --out, where generate.py and Transformers can load it. Ctrl-C or SIGTERM saves the
run at the end of the step, and the same command resumes it. After a crash it resumes from the last
save. Either way it ends with the bits of an unbroken run. A finished run is never written again.

It takes the dense models that generate.py does, and trains on one device. The end of the text is
held out, and its loss is reported as the run goes. Text files can be in UTF-8, in Windows-1252, or
in UTF-16 with a byte order mark. A named file that is none of these is an error. In a folder, such
files and hidden ones are skipped and counted.

With --lora, the adapters are merged into the weights that they were trained over. By default those
are in FP8, so the saved model keeps their rounding error, and the first loss is above the original
model's. --precision bf16 avoids both.

    python examples/finetune.py
    python examples/finetune.py Qwen/Qwen3-1.7B --text notes/ --lora 16 --out my-model
    python examples/finetune.py Qwen/Qwen2.5-7B --text data --batch 512 --microbatches 128 --offload
"""

import argparse
import dataclasses
import hashlib
import math
import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from pydoc_data.topics import topics

import jax
from finetuning.progress import RunFolder, asked_to_stop, fingerprint, open_run
from finetuning.sequences import Sequences, cut_sequences
from finetuning.trainer import Settings, Trainer
from inference.architecture import read_architecture
from inference.source import find_folder, read_settings, read_tokenizer
from inference.weights import load_params, random_params, stacked
from lm.paths import local_folder
from lm.text import read_paths
from tqdm import tqdm

import jaxbf16

EVALUATIONS = 5  # How often a run reports its held-out loss.
MINIMUMS = {
    **dict.fromkeys(["steps", "batch", "seq_len", "microbatches"], 1),
    **dict.fromkeys(["lora", "seed", "save_minutes"], 0),
}


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, on_cpu = parser.add_argument, jax.default_backend() == "cpu"
    add("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M", help="hub name or folder")
    add("--text", type=Path, nargs="+", help="files or folders; by default, Python's help topics")
    add("--out", type=local_folder, default="finetuned", help="a new folder, or a run to resume")
    add("--lora", type=int, default=0, metavar="RANK", help="train only adapters of this rank")
    add("--precision", choices=["bf16", "fp8"], help="by default, FP8 with --lora or if it is fast")
    add("--steps", type=int, default=20 if on_cpu else 200)
    add("--batch", type=int, default=2 if on_cpu else 8, help="the sequences in a step")
    add("--seq-len", type=int, default=128 if on_cpu else 1024, help="the tokens in a sequence")
    add("--learning-rate", type=float, help="its peak; by default, 1e-4, or 1e-3 with --lora")
    add("--seed", type=int, default=0)
    add("--save-minutes", type=float, default=10, help="the time between saves of the run")
    add("--microbatches", type=int, default=1, help="take each batch in so many parts")
    add("--recompute", action="store_true", help="keep no activations inside a layer")
    add("--offload", action="store_true", help="keep AdamW's moments in the host's memory")
    add(
        "--scan",
        action=argparse.BooleanOptionalAction,
        default=on_cpu,
        help="scan the layers, which compiles sooner but runs slower",
    )
    add("--random-weights", action="store_true", help="take only the model's sizes and tokenizer")
    add("--no-save", action="store_true", help="write nothing, as for measuring the speed")
    arguments = parser.parse_args(argv)
    if arguments.learning_rate is None:
        arguments.learning_rate = 1e-3 if arguments.lora else 1e-4
    if arguments.precision is None:
        arguments.precision = "fp8" if arguments.lora or jaxbf16.capabilities().fp8_gemm else "bf16"
    check_arguments(parser, arguments)
    return arguments


def check_arguments(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    for name, least in MINIMUMS.items():
        if not least <= getattr(arguments, name) < 2**31:
            parser.error(f"--{name.replace('_', '-')} must be from {least} to 2**31 - 1")
    if not 0 < arguments.learning_rate < math.inf:
        parser.error("--learning-rate must be a positive number")
    if arguments.batch % arguments.microbatches:
        parser.error(f"--microbatches must divide the --batch of {arguments.batch}")
    out = arguments.out.resolve()
    if not arguments.no_save and any(out.is_relative_to(p.resolve()) for p in arguments.text or []):
        parser.error(f"--out {arguments.out} is within --text, so its files would be trained on")


def train(
    trainer: Trainer, sequences: Sequences, folder: RunFolder | None, save_minutes: float
) -> None:
    steps, size = trainer.settings.steps, trainer.settings.batch
    done, saved_at, seconds = folder.resume(trainer) if folder else 0, time.monotonic(), []

    def report() -> None:
        loss, precision = trainer.evaluate(sequences.held_out), trainer.settings.precision
        tqdm.write(f"After {done} steps, the held-out loss is {loss:.4f} in {precision}")

    report()
    with asked_to_stop() as stop:
        # Ctrl-C also ends a `tee` that reads the output, and the run must still be saved.
        with suppress(BrokenPipeError), tqdm(total=steps, initial=done, unit="step") as bar:
            while done < steps and not stop.is_set():
                start = time.monotonic()
                loss, done = trainer.step(sequences.batch(done, size)), done + 1
                seconds.append(time.monotonic() - start)
                if folder and time.monotonic() - saved_at >= 60 * save_minutes:
                    folder.save(done, trainer)
                    saved_at = time.monotonic()
                timed = seconds[1:] or seconds  # The first step compiles.
                speed = len(timed) * size * trainer.settings.seq_len / sum(timed)
                bar.set_postfix_str(f"loss {loss:.3f}, {speed:,.0f} tokens a second", refresh=False)
                bar.update()
                if done == steps or done % math.ceil(steps / EVALUATIONS) == 0:
                    report()
        if folder and seconds:
            folder.save(done, trainer)
    if done < steps:
        sys.exit(f"Stopped after {done} steps." + " The same command resumes." * bool(folder))
    if seconds:
        print(f"Trained at {speed:,.0f} tokens a second")


def read_text(paths: list[Path] | None) -> str:
    if not paths:
        return "\n".join(topics.values())
    corpus = read_paths(paths)
    print(f"Files of text: {corpus.files}. Skipped as hidden or not text: {corpus.skipped}.")
    return corpus.text.decode()


def run(arguments: argparse.Namespace) -> None:
    settings = Settings(
        **{f.name: getattr(arguments, f.name) for f in dataclasses.fields(Settings)}
    )
    text = read_text(arguments.text)
    source = find_folder(arguments.model, weights=not settings.random_weights)
    model = read_architecture(read_settings(source / "config.json"))
    if model.mixture:
        raise ValueError(
            "config.json: model_type 'qwen3_moe' is not supported for fine-tuning, which has no "
            "loss to keep its experts balanced"
        )
    model.check_length(settings.seq_len)
    sequences = cut_sequences(text, read_tokenizer(source), settings.seq_len, settings.seed)
    if (largest := max(sequences.training.max(), sequences.held_out.max())) >= model.vocabulary:
        raise ValueError(f"the tokenizer gave {largest}, but vocab_size is {model.vocabulary}")
    passes = settings.steps * settings.batch / len(sequences.training)
    print(f"In {settings.steps} steps, {arguments.model} sees the text {passes:.2f} times")

    fp8 = settings.lora > 0 and settings.precision == "fp8"
    params = (
        random_params(model, settings.seed, fp8=fp8)
        if settings.random_weights
        else load_params(source, model, fp8=fp8)
    )
    params = stacked(params) if settings.scan else params
    if arguments.no_save:
        trainer = Trainer(model, params, settings, arguments.offload)
        return train(trainer, sequences, None, arguments.save_minutes)
    hashes = {
        "model": fingerprint(source, weights=not settings.random_weights),
        "text": hashlib.sha256(text.encode()).hexdigest(),
    }
    with open_run(arguments.out, hashes | vars(settings)) as folder:
        if folder.is_finished():
            print("This run had already finished.")
        else:
            trainer = Trainer(model, params, settings, arguments.offload)
            train(trainer, sequences, folder, arguments.save_minutes)
            folder.save_model(trainer, source)
    print(f"To try the model: python examples/generate.py {arguments.out}")


def main(argv: list[str] | None = None) -> None:
    # A 7B model needs more than JAX's usual share of an H100.
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:  # JAX refuses to have both names set.
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")
    try:
        run(parse_arguments(argv))
    except (ValueError, OSError, jax.errors.JaxRuntimeError) as error:
        remedy = "\nTry --microbatches, --recompute, --offload or --lora."
        sys.exit(f"error: {error}" + remedy * ("RESOURCE_EXHAUSTED" in str(error)))
    except KeyboardInterrupt:
        sys.exit("Stopped.")


if __name__ == "__main__":
    main()
