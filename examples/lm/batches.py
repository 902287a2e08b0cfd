"""Text cut into batches of byte tokens, for training and held out."""

import dataclasses
from collections.abc import Iterator

import numpy as np
import numpy.typing as npt

Tokens = npt.NDArray[np.uint8]

_HELD_OUT_FRACTION = 0.05
_MOST_HELD_OUT_BATCHES = 16


@dataclasses.dataclass(frozen=True)
class Batches:
    """Both arrays are `[batches, batch, seq_len + 1]`: the last byte is only a target."""

    training: Tokens
    held_out: Tokens

    def cycle(self, steps: int) -> Iterator[Tokens]:
        """One training batch for each step, starting over if the text runs out."""
        return (self.training[step % len(self.training)] for step in range(steps))


def cut_batches(text: bytes, *, batch: int, seq_len: int, seed: int) -> Batches:
    """Shuffles sequences that do not overlap, so that no held-out byte is trained on."""
    window = seq_len + 1
    count = len(text) // (batch * window)
    if count < 2:
        raise ValueError(
            f"too little text: {len(text):,} bytes, but one training and one held-out batch need "
            f"{2 * batch * window:,}; give more --text, or lower --batch or --seq-len"
        )
    sequences = np.frombuffer(text, np.uint8, count * batch * window).reshape(-1, window)
    batches = np.random.default_rng(seed).permutation(sequences).reshape(count, batch, window)
    held_out = min(max(1, int(count * _HELD_OUT_FRACTION)), _MOST_HELD_OUT_BATCHES)
    return Batches(training=batches[held_out:], held_out=batches[:held_out])
