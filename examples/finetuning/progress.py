"""A run's folder: the state from which it resumes, and the finished model."""

import contextlib
import hashlib
import json
import shutil
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import jax
import orbax.checkpoint as ocp
from inference.source import COMPANIONS, read_settings
from inference.weights import to_tensors

import jaxbf16
from finetuning.lora import merged
from finetuning.trainer import Trainer


class RunFolder:
    """Orbax replaces the saved state only once a newer one is whole."""

    def __init__(self, path: Path) -> None:
        self.path = path
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1, cleanup_tmp_directories=True, enable_async_checkpointing=False
        )
        self._states = ocp.CheckpointManager(path / "state", options=options)

    def is_finished(self) -> bool:
        """`save_checkpoint` writes this file last, so the model is whole once it exists."""
        return any(self.path.glob("model.safetensors*"))

    def is_blank(self) -> bool:
        return self._states.latest_step() is None and not self.is_finished()

    def save(self, step: int, trainer: Trainer) -> None:
        """Saves the trainer's state, unless that of this step is already saved."""
        state = jax.tree.leaves((trainer.groups, trainer.moments))
        self._states.save(step, args=ocp.args.StandardSave(state))

    def resume(self, trainer: Trainer) -> int:
        """Restores the last saved state into `trainer`, and gives the number of its steps."""
        if (step := self._states.latest_step()) is None:
            return 0
        arrays, structure = jax.tree.flatten((trainer.groups, trainer.moments))
        types = list(map(ocp.utils.to_shape_dtype_struct, arrays))
        for array in arrays:
            array.delete()  # There may be no room for both.
        arrays = self._states.restore(step, args=ocp.args.StandardRestore(types))
        trainer.groups, trainer.moments = jax.tree.unflatten(structure, arrays)
        return step

    def save_model(self, trainer: Trainer, source: Path) -> None:
        for name in COMPANIONS:
            if (source / name).exists():
                shutil.copyfile(source / name, self.path / name)
        config = read_settings(source / "config.json")
        config |= {name: "bfloat16" for name in ("dtype", "torch_dtype") if name in config}
        tensors = to_tensors(trainer.params())
        config["tie_word_embeddings"] = "lm_head.weight" not in tensors
        jaxbf16.save_checkpoint(
            self.path, merged(tensors) if trainer.frozen else tensors, config=config
        )


@contextlib.contextmanager
def open_run(path: Path, identity: dict[str, Any]) -> Iterator[RunFolder]:
    """Locks the folder. Refuses one that holds anything but a run with that `identity`."""
    path = path.expanduser().resolve()
    record = path / "run.json"
    is_run = record.exists() and set(read_settings(record)) == set(identity)
    if path.is_file() or (any(path.glob("[!.]*")) and not is_run):
        raise ValueError(f"{path} is not empty, and holds no run to resume. Change --out.")
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(path / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(f"another run is using {path}. Wait for it, or change --out.") from None
    with lock:
        # The record comes before the state's folder, so that a kill leaves a folder that is known.
        if not record.exists() or RunFolder(path).is_blank():
            (draft := path / ".run.json").write_text(json.dumps(identity, indent=2))
            draft.replace(record)
        began = read_settings(record)
        if changed := [name for name in identity if identity[name] != began.get(name)]:
            was = ", ".join(
                f"another {name}" if name in ("model", "text") else f"{name} {began.get(name)}"
                for name in changed
            )
            raise ValueError(f"{path} holds a run with {was}. Repeat that, or change --out.")
        yield RunFolder(path)


def fingerprint(source: Path, *, weights: bool) -> str:
    """A hash of the files that decide a run's result, wherever they are kept."""
    files = [source / "config.json", source / "tokenizer.json"]
    whole = hashlib.sha256()
    for file in files + (sorted(source.glob("[!.]*.safetensors")) if weights else []):
        with file.open("rb") as content:
            whole.update(hashlib.file_digest(content, "sha256").digest())
    return whole.hexdigest()


@contextlib.contextmanager
def asked_to_stop() -> Iterator[threading.Event]:
    """Turns Ctrl-C and a scheduler's SIGTERM into an event, so that the run can be saved."""
    event, signals = threading.Event(), (signal.SIGINT, signal.SIGTERM)
    before = [signal.signal(number, lambda *_: event.set()) for number in signals]
    try:
        yield event
    finally:
        for number, handler in zip(signals, before, strict=True):
            signal.signal(number, handler)
