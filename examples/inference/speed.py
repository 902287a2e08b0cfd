"""The speed of decoding, by the clock on the host."""

import dataclasses
import time
from collections.abc import Iterable, Iterator


@dataclasses.dataclass
class Stopwatch:
    """It starts when the first tokens come, so it counts neither compiling nor the prompts."""

    steps: int = 0
    tokens: int = 0
    seconds: float = 0.0

    def timed(self, steps: Iterable[dict[int, int]]) -> Iterator[dict[int, int]]:
        start = None
        for new in steps:
            if start is None:
                start = time.perf_counter()
            else:
                self.steps, self.tokens = self.steps + 1, self.tokens + len(new)
                self.seconds = time.perf_counter() - start
            yield new

    def __str__(self) -> str:
        return (
            f"decoded {self.tokens / self.seconds:,.1f} tokens a second, "
            f"in {self.steps} steps of {1000 * self.seconds / self.steps:,.2f} ms"
        )
