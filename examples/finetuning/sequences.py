"""Text as sequences of tokens: those that are held out, and those of each step."""

import dataclasses

import numpy as np
import numpy.typing as npt
from inference.source import Tokenizer
from tqdm import tqdm

Tokens = npt.NDArray[np.int32]

PIECE = 2**20  # A tokenizer needs about a hundred bytes for each character that it is given.
HELD_OUT_SHARE, MOST_HELD_OUT = 0.05, 16


@dataclasses.dataclass(frozen=True)
class Sequences:
    """Both arrays are `[sequences, length + 1]`: the last token is only a target."""

    training: Tokens
    held_out: Tokens
    seed: int

    def batch(self, step: int, size: int) -> Tokens:
        """Each pass over the text has its own order. No state is needed to resume."""
        epochs, places = np.divmod(np.arange(step * size, (step + 1) * size), len(self.training))
        orders = {
            epoch: np.random.default_rng([self.seed, epoch]).permutation(len(self.training))
            for epoch in set(epochs)
        }
        return self.training[[orders[epoch][i] for epoch, i in zip(epochs, places, strict=True)]]


def cut_sequences(text: str, tokenizer: Tokenizer, length: int, seed: int) -> Sequences:
    """The end of the text is held out."""
    starts = tqdm(range(0, len(text) + 1, PIECE), "encoding", leave=False, delay=1)
    pieces = (tokenizer.encode(text[i : i + PIECE], add_special_tokens=i == 0).ids for i in starts)
    tokens = np.concatenate([np.array(piece, np.int32) for piece in pieces])
    if (count := len(tokens) // (length + 1)) < 2:
        raise ValueError(
            f"too little text: {len(tokens):,} tokens, but one sequence to train on and one to "
            f"hold out need {2 * (length + 1):,}; give more --text, or lower --seq-len"
        )
    sequences = tokens[: count * (length + 1)].reshape(count, -1)
    held_out = min(max(1, int(count * HELD_OUT_SHARE)), MOST_HELD_OUT)
    return Sequences(sequences[:-held_out], sequences[-held_out:], seed)
