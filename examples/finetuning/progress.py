"""A run's folder: the state from which it resumes, and the finished model."""

import contextlib
import json
import shutil
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from inference.source import COMPANIONS, read_settings
from inference.weights import to_tensors

import jaxbf16
from finetuning.lora import merged
from finetuning.trainer import Trainer


class RunFolder:
    """Orbax replaces the saved state only once a newer one is whole."""

    def __init__(self, path: Path, identity: dict[str, Any]) -> None:
        """Refuses a folder that holds anything but a run with that `identity`."""
        self.path, record = path.expanduser().resolve(), path.expanduser() / "run.json"
        if record.exists():
            began = read_settings(record)
            if changed := [name for name in identity if identity[name] != began.get(name)]:
                was = ", ".join(f"{name} {began.get(name)}" for name in changed)
                raise ValueError(f"{path} holds a run with {was}. Repeat that, or change --out.")
        elif self.path.exists() and any(self.path.glob("[!.]*")):
            raise ValueError(f"{path} is not empty, and holds no run to resume. Change --out.")
        else:
            self.path.mkdir(parents=True, exist_ok=True)
            (draft := self.path / ".run.json").write_text(json.dumps(identity, indent=2))
            draft.replace(record)
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1, cleanup_tmp_directories=True, enable_async_checkpointing=False
        )
        self._states = ocp.CheckpointManager(self.path / "state", options=options)

    def save(self, step: int, trainer: Trainer) -> None:
        state = jax.tree.leaves((trainer.groups, trainer.moments))
        self._states.save(step, args=ocp.args.StandardSave(state))

    def resume(self, trainer: Trainer) -> int:
        """Gives the number of steps that were done."""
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
        jaxbf16.save_checkpoint(
            self.path, merged(tensors) if trainer.frozen else tensors, config=config
        )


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
