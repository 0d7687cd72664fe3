"""The docs' examples run, and its references are complete."""

import inspect
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import get_args, get_type_hints

import pytest
import typer.main

import lite_mlu
from lite_mlu.cli.commands import app
from lite_mlu.cli.flags import CompileFlags
from lite_mlu.language.registry import families
from lite_mlu.support import operators_page
from mlu_bridges.passes import pipeline_for
from mlu_bridges.techniques import Techniques
from mlu_sim import isa
from mlu_sim.chip import KEYS, load_chip
from mlu_sim.formats import FORMATS, Use, formats_for
from mlu_sim.formula import PRIMITIVES
from support.commands import lite_mlu_command
from support.graphs import MODELS, ROOT

PAGES = [*ROOT.glob("*.md"), *sorted((ROOT / "docs").glob("*.md"))]


def text_of(name):
    return (ROOT / "docs" / name).read_text()


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def pages_with(language):
    return [pytest.param(page, id=page.name) for page in PAGES if blocks(page, language)]


@pytest.fixture(autouse=True)
def in_a_folder_with_the_models(tmp_path, monkeypatch):
    (tmp_path / "models").symlink_to(MODELS)
    monkeypatch.chdir(tmp_path)


def loosely(text):
    """Spacing does not count, nor do fractions, whose last digits depend on the processor."""
    lines = (re.sub(r"\d+\.\d+|─+", "#", " ".join(line.split())) for line in text.splitlines())
    return "\n".join(filter(None, lines))


@pytest.mark.parametrize("page", pages_with("console"))
def test_commands_print_what_is_shown(page):
    Path("program.asm").write_text("".join(blocks(page, "asm")))
    for example in re.split(r"^\$ lite-mlu ", "".join(blocks(page, "console")), flags=re.MULTILINE)[
        1:
    ]:
        words, _, shown = example.partition("\n")
        outcome = lite_mlu_command(*shlex.split(words))
        for part in re.split(r"^\.\.\.$", shown, flags=re.MULTILINE):
            assert loosely(part) in loosely(outcome.err + outcome.out)


@pytest.mark.parametrize("page", pages_with("python"))
def test_python_examples_run(page):
    script, environment = (
        "\n".join(blocks(page, "python")),
        os.environ | {"PYTHONPATH": str(ROOT / "tests")},
    )
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]+)#?([^)]*)\)", page.read_text()):
        assert (page.parent / target).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


def test_the_operators_page_is_current():
    assert text_of("operators.md") == operators_page()


def test_the_families_are_those_of_the_registry():
    rows = re.findall(r"^\| ([^`|]+) \| (`.*`) \|$", text_of("language-models.md"), re.MULTILINE)
    listed = {kind: name for name, kinds in rows for kind in re.findall(r"`(\w+)`", kinds)}
    assert listed == {kind: own.__doc__ for kind, own in families().items()} | {
        "model_type": "Family"
    }


def test_the_references_are_complete():
    commands = typer.main.get_command(app).commands.values()
    report = lite_mlu.load(MODELS / "digits_int8.onnx").estimate().to_dict()
    kinds = (kind for kind in isa.Instruction.__args__ if kind is not isa.Collective)
    mnemonics = [*(kind.__name__.lower() for kind in kinds), *get_args(isa.Pattern)]
    wanted = {
        "cli.md": [flag for c in commands for p in c.params for flag in p.opts if flag[0] == "-"],
        "api.md": [*inspect.signature(lite_mlu.load).parameters, *report, *report["layers"][0]],
        "chips.md": KEYS,
        "instructions.md": [*mnemonics, *PRIMITIVES],
    }
    for name, words in wanted.items():
        assert [
            word for word in words if not re.search(rf"`{re.escape(word)}\b", text_of(name))
        ] == []


@pytest.mark.parametrize("use", Use)
def test_the_command_line_offers_the_formats_of_the_table(use):
    (choices,) = get_args(get_type_hints(CompileFlags)[use.name.lower()])[:1]
    assert list(get_args(choices)) == ["model", *(own.name for own in formats_for(use))]


def test_the_table_of_formats_is_current():
    for own in FORMATS.values():
        uses = " | ".join("yes" if use in own.uses else "no" for use in Use)
        energy = f"{own.mac_picojoules:g}" if own.mac_picojoules else "none"
        assert f"| `{own.name}` | {own.bits:g} | {uses} | {energy} |" in text_of("formats.md")


def section_of(link):
    path, _, anchor = link.partition("#")
    sections = re.split(r"^(?=#+ )", (ROOT / path).read_text(), flags=re.MULTILINE)
    titles = (own.partition("\n")[0].lstrip("# ") for own in sections)
    anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
    return sections[anchors.index(anchor)]


def test_the_headline_figures_are_those_of_their_pages():
    def figures(text):
        return set(re.findall(r"(?<![\w.-])\d+(?:\.\d+)?%|(?<![\w.-])\d+\.\d+", text))

    points = section_of("README.md#figures").split("\n- ")[1:]
    assert len(points) >= 4
    for point in points:
        (link,) = re.findall(r"\]\((.*?)\)", point)
        assert set() < figures(point) <= figures(section_of(link))


def test_the_passes_are_listed_in_their_order():
    names = [own.name for own in pipeline_for(load_chip("mlu370"), Techniques())]
    listed = text_of("exploring.md").partition("in order:")[2].partition(".\n")[0]
    assert re.findall(r"`(.*?)`", listed) == names
