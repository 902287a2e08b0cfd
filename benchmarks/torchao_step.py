"""The training step of `transformer.py` in PyTorch, compiled, with torchao's tensorwise FP8.

It runs in a process of its own, for the two frameworks' models do not fit on one GPU together. Its
arguments are the seconds to time, and the fields of an `Architecture`. It prints one line of JSON.
"""

import json
import sys
from typing import Any

import timer
import torch
from torch import Tensor, nn
from torch.nn import attention, functional
from torchao.float8 import convert_to_float8_training

BATCH, LENGTH, HEAD_DIM = 2, 4096, 128


def rms_norm(x: Tensor, gain: Tensor) -> Tensor:
    return functional.rms_norm(x.float(), gain.shape, gain, 1e-6).to(x.dtype)


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.float().split(HEAD_DIM // 2, -1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1).to(x.dtype)


def linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=0.02)
    return layer


class Block(nn.Module):
    def __init__(self, width: int, hidden: int, keys: int) -> None:
        super().__init__()
        self.gains = nn.ParameterList(torch.ones(width) for _ in range(2))
        self.qkv = nn.ModuleList(linear(width, size) for size in (width, keys, keys))
        self.out, self.down = linear(width, width), linear(hidden, width)
        self.gate, self.up = linear(width, hidden), linear(width, hidden)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        normed = rms_norm(x, self.gains[0])
        query, key, value = (own(normed).unflatten(-1, (-1, HEAD_DIM)) for own in self.qkv)
        heads_first = (
            own.transpose(1, 2) for own in (rotated(query, cos, sin), rotated(key, cos, sin), value)
        )
        mixed = functional.scaled_dot_product_attention(
            *heads_first, is_causal=True, enable_gqa=True
        )
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        normed = rms_norm(x, self.gains[1])
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


@torch.compile
def head_and_loss(x: Tensor, gain: Tensor, head: Tensor, labels: Tensor) -> Tensor:
    logits = functional.linear(rms_norm(x, gain), head).float()
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


class Model(nn.Module):
    def __init__(
        self, width: int, hidden: int, keys: int, vocabulary: int, layers: int, tied: int
    ) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(width, hidden, keys) for _ in range(layers))
        convert_to_float8_training(self.blocks)
        for block in self.blocks:
            block.compile()
        self.gain, self.embedding = (
            nn.Parameter(torch.ones(width)),
            linear(width, vocabulary).weight,
        )
        self.head = self.embedding if tied else linear(width, vocabulary).weight
        frequencies = 1e6 ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
        angles = torch.outer(torch.arange(LENGTH), frequencies)[:, None]
        self.cos, self.sin = angles.cos(), angles.sin()

    def forward(self, tokens: Tensor) -> Tensor:
        x = functional.embedding(tokens[:, :-1], self.embedding).bfloat16()
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        return head_and_loss(x, self.gain, self.head, tokens[:, 1:])


def main() -> None:
    with torch.device("cuda"):
        model = Model(*map(int, sys.argv[2:]))
        tokens = torch.randint(len(model.embedding), (BATCH, LENGTH + 1))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)

    def step() -> Any:
        cudnn = attention.sdpa_kernel(attention.SDPBackend.CUDNN_ATTENTION)
        with torch.autocast("cuda", torch.bfloat16), cudnn:
            loss = model(tokens)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return torch.cuda.current_stream().record_event()

    seconds = float(sys.argv[1])
    contender = timer.Contender(
        "torchao", step, 0, wait=torch.cuda.Event.synchronize, fills_queue=True
    )
    [timing] = timer.time_sustained([contender], seconds, seconds / 2)
    print(json.dumps([timing.seconds, timing.error, torch.cuda.max_memory_allocated()]))


if __name__ == "__main__":
    main()
