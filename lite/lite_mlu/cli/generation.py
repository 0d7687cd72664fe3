"""The work of `lite-mlu generate`."""

import sys
from pathlib import Path

from lite_mlu.cli import tables
from lite_mlu.cli.chat import as_chat
from lite_mlu.cli.job import Job
from lite_mlu.cli.outputs import write_json
from lite_mlu.cli.text import Tokenizer, find_tokenizer, folders_of, stop_tokens
from lite_mlu.language import hub
from lite_mlu.language.generation.estimate import GenerationReport
from lite_mlu.language.generation.greedy import Stream
from lite_mlu.pages.generation import generation_page, paces
from mlu_sim.errors import Error
from mlu_sim.files import write_text


def write_on(
    job: Job, prompt: str, most: int, tokenizer_file: Path | None, is_chat: bool
) -> GenerationReport:
    """Print the text as it comes. Of a chat, that is only the answer."""
    name = hub.name_in(job.path)
    path = hub.fetched(name, *hub.TEXT_FILES) if name else job.path
    tokenizer_file = tokenizer_file or find_tokenizer(path)
    tokenizer = Tokenizer(tokenizer_file)
    folders = [*folders_of(path), tokenizer_file.parent]
    stops = stop_tokens(folders)
    ids = tokenizer.encode(as_chat(prompt, folders) if is_chat else prompt, adds_marks=not is_chat)
    if not len(ids):
        raise Error("The prompt has no tokens.")
    text_of, start = tokenizer.continuing(ids), "" if is_chat else prompt
    stream = Stream(job.model, [ids], most)
    for choice in stream:
        token = int(choice.tokens[0])
        sys.stdout.write(_printable(start + text_of(token)))
        sys.stdout.flush()
        start = ""
        if token in stops:
            break
    sys.stdout.write("\n\n")
    return stream.report()


def _printable(text: str) -> str:
    """A model must not send commands to the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)


def show(job: Job, report: GenerationReport, path: Path | None, html: Path | None) -> None:
    write_json(path, path and report.to_dict())
    if html:
        write_text(html, generation_page(report, paces(job.model, report.batch), job.origin()))
    tables.show_generation(report, report.prompt_tokens)
