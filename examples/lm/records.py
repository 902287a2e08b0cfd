"""Finished runs on disk, so that a long comparison can stop and go on."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from lm.training import Run


class Records:
    """A folder with a JSON file for each run. A run's `health` is not kept.

    A run that diverged is kept too: Python's `json` writes and reads NaN and Infinity.
    """

    def __init__(self, folder: Path, conditions: Mapping[str, Any]) -> None:
        """Refuses a folder whose runs had other `conditions`, for they could not be compared."""
        self._folder, self._conditions = folder, dict(conditions)
        folder.mkdir(parents=True, exist_ok=True)
        self._runs = {run.name: run for run in map(self._read, sorted(folder.glob("[!.]*.json")))}

    def recall_or_train(self, name: str, train: Callable[[], Run]) -> Run:
        if name in self._runs:
            return self._runs[name]
        run = train()
        kept = vars(dataclasses.replace(run, health=None))
        # Renaming makes the file appear whole, or not at all.
        draft = self._folder / f".{name}.json"
        draft.write_text(json.dumps({"conditions": self._conditions, "run": kept}))
        draft.replace(self._folder / f"{name}.json")
        return run

    def _read(self, file: Path) -> Run:
        try:
            record = json.loads(file.read_bytes())
            run, conditions = Run(**record["run"]), dict(record["conditions"])
        except (ValueError, KeyError, TypeError):
            raise ValueError(f"--keep: {file} is not a run's record; name another folder") from None
        for name, value in self._conditions.items():
            if conditions.get(name) != value:
                raise ValueError(
                    f"--keep: {file} had {name} {conditions.get(name)}, not {value}; repeat that, "
                    "or name another folder"
                )
        return run
