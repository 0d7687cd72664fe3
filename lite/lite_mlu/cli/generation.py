"""The work of `lite-mlu generate`."""

import sys
from pathlib import Path

import numpy as np

from lite_mlu.cli import tables
from lite_mlu.cli.job import Job
from lite_mlu.cli.outputs import write_json
from lite_mlu.cli.text import Tokenizer, find_tokenizer, folders_of, stop_tokens
from lite_mlu.language.generation.estimate import estimate_generation
from lite_mlu.language.generation.greedy import stream_tokens
from lite_mlu.pages.generation import generation_page, paces
from mlu_sim.errors import Error
from mlu_sim.files import write_text


def write_on(job: Job, prompt: str, most: int, tokenizer_file: Path | None) -> tuple[int, int]:
    """Print the text as it comes. Return how many tokens the prompt has, and how many followed."""
    tokenizer_file = tokenizer_file or find_tokenizer(job.path)
    tokenizer = Tokenizer(tokenizer_file)
    stops = stop_tokens([*folders_of(job.path), tokenizer_file.parent])
    ids = tokenizer.encode(prompt)
    if not len(ids):
        raise Error("The prompt has no tokens.")
    text_of = tokenizer.continuing(ids)
    count = 0
    for (token,), _ in stream_tokens(job.model, np.array([ids]), most):
        piece = text_of(int(token))
        sys.stdout.write(_printable(piece if count else prompt + piece))
        sys.stdout.flush()
        count += 1
        if token in stops:
            break
    sys.stdout.write("\n\n")
    return len(ids), count


def _printable(text: str) -> str:
    """A model must not send commands to the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)


def report(
    job: Job, prompt_tokens: int, new_tokens: int, batch: int, path: Path | None, html: Path | None
) -> None:
    estimate = estimate_generation(job.model, prompt_tokens, new_tokens, batch)
    write_json(path, path and estimate.to_dict())
    if html:
        write_text(html, generation_page(estimate, paces(job.model, batch), job.origin()))
    tables.show_generation(estimate, prompt_tokens)
