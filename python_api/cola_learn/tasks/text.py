"""Predicting the next byte of a text."""

import zlib
from dataclasses import replace
from typing import Any

from cola_learn.data.files import read_file
from cola_learn.data.text import encode, read_ptb, read_text, read_wikitext
from cola_learn.tasks.task import Problem, Recipe, Source, Task
from cola_learn.training import Stream

LEAST_ROW_BYTES = 500  # a short text gets fewer rows, or it would be over after a few windows


def next_byte(texts: list[bytes], notes: dict[str, Any]) -> Problem:
    """From the training, validation and test texts."""
    notes = {"vocabulary": sorted(set(texts[0]))} | notes
    train, valid, test = (Stream.next_step(encode(text, notes["vocabulary"])) for text in texts)
    size = len(notes["vocabulary"]) + 1
    return Problem(train, test, {"input_size": size, "output_size": size, "tokens": True}, valid, notes)


def load_text(source: Source) -> Problem:
    if source.path is None or source.path.is_dir():
        raise ValueError("this task needs one text file; name it with --data")
    text = read_text(read_file(source.path))
    checksum, held = zlib.crc32(text), len(text) // 20
    notes = {"checksum": checksum} | source.notes
    # To a saved model, all of another text is new.
    test = text[-held:] if notes["checksum"] == checksum else text
    problem = next_byte([text[: -2 * held], text[-2 * held : -held], test], notes)
    if source.recipe.rule_in_use == "cola" or "batch_size" in source.named:
        return problem
    rows = min(source.recipe.batch_size, -(-len(text) // LEAST_ROW_BYTES))
    return replace(problem, recipe=replace(source.recipe, batch_size=rows))


PTB_CHAR = Task(
    "ptb-char",
    "Predict the next character of Penn Treebank.",
    lambda source: next_byte(read_ptb(source.path), source.notes),
    Recipe(epochs=1, lr=0.16),
    others=(Recipe(cell="lstm", memory=4, epochs=1, lr=0.02),),
    better="--cell lstm",
)
WIKITEXT_2 = Task(
    "wikitext-2",
    "Predict the next byte of WikiText-2.",
    lambda source: next_byte(read_wikitext(source.path), source.notes),
    Recipe(epochs=1, lr=0.16),
    others=(Recipe(cell="lstm", memory=4, epochs=1, lr=0.02),),
    better="--cell lstm",
)
TEXT = Task(
    "text",
    "Predict the next byte of the UTF-8 file named by --data. Its last tenth is held out.",
    load_text,
    Recipe(epochs=5, batch_size=32, lr=0.12),
    others=(Recipe(cell="lstm", memory=4, epochs=5, batch_size=32, lr=0.012),),
    better="--cell lstm",
)
