"""cola-kernels generate MODEL"""

import math
import unicodedata
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from typer import Argument, Option

import cola_kernels as ck
from cola_kernels.checkpoint import read_notes
from cola_learn.cli import common
from cola_learn.data.text import encode


def generate(
    model: Annotated[Path, Argument(help="A file written by train text, ptb-char or wikitext-2 with --save.")],
    prompt: Annotated[str, Option(help="The text to go on from.")] = "",
    length: Annotated[int, Option(min=0, max=10**6, help="How many bytes to add.")] = 500,
    temperature: Annotated[float, Option(help="Lower is more cautious; 0 always takes the likeliest byte.")] = 0.8,
    seed: Annotated[int, Option(min=0, help="Of the random choices.")] = 0,
    as_json: common.Json = False,
) -> None:
    """Write text with a saved text model."""
    with common.plain_errors():
        if not 0 <= temperature < math.inf:
            raise ValueError(f"--temperature is {temperature}, expected a finite number of at least 0")
        data_notes = read_notes(model).get("data")
        if not isinstance(data_notes, dict) or "vocabulary" not in data_notes:
            raise ValueError(f"{model} is not a text model, expected one from train text, ptb-char or wikitext-2")
        start = unicodedata.normalize("NFC", prompt).encode(errors="replace")
        added = continuation(ck.load(model), data_notes["vocabulary"], start, length, temperature, seed)
    text = (start + added).decode(errors="replace")
    common.report({"text": text}, as_json, text)


@torch.no_grad()
def continuation(net: Any, vocabulary: list[int], start: bytes, length: int, temperature: float, seed: int) -> bytes:
    """`length` bytes that follow `start`, or a line's end if that is empty. They are all in the vocabulary."""
    rng, chosen, state = np.random.default_rng(seed), bytearray(), None
    tokens = torch.from_numpy(encode(start or b"\n", vocabulary)).long()[:, None]
    for _ in range(length):
        outputs, state = net(tokens, state)
        scores = outputs[-1, 0, : len(vocabulary)].numpy()
        # The largest score after adding Gumbel noise is a sample of the softmax.
        token = int((scores + temperature * rng.gumbel(size=len(scores))).argmax())
        chosen.append(vocabulary[token])
        tokens = torch.tensor([[token]])
    return bytes(chosen)
