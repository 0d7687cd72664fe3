"""The pages as a reader meets them, in a browser."""

import html
import json
import re

import onnx
import pytest

import lite_mlu
from lite_mlu.pages.rendering import report_page
from support.browser import in_a_browser
from support.commands import lite_mlu_command as command
from support.graphs import ROOT, Net, floats, mlp

SCRIPT = "</script><script>alert(1)</script>"
LONG = "a_name_without_any_space_" * 12
DECODER = next((ROOT / "tests" / "data" / "decoders").glob("llama*"))
LOOKS = """
const heading = all("table").at(-1).querySelector("th.number");
click(heading.firstChild);
const rows = [...heading.closest("table").tBodies[0].rows];
const boxes = all("svg text").map(text => text.getBoundingClientRect());
return {
  text: document.body.innerText,
  sorted: rows.map(row => row.cells[heading.cellIndex]?.dataset.value ?? null),
  width: document.documentElement.scrollWidth,
  lettering: Math.min(...boxes.map(box => box.height)),
  inside: boxes.every(box => box.left >= 0 && box.right <= innerWidth),
  paper: getComputedStyle(document.body).backgroundColor,
};
"""


@pytest.fixture
def model(tmp_path):
    net = Net()
    x = net.MatMul(net.input(floats(40, 300), SCRIPT, ["n", 300]), floats(300, 200), name=SCRIPT)
    x = net.MatMul(x, floats(200, 900), name="=1+1")
    net.MatMul(net.EyeLike(x, name="</td>&amp;"), floats(900, 7), name=LONG)
    onnx.save(net.model(), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


@pytest.fixture
def page(tmp_path):
    return tmp_path / "page.html"


def read_on_a_phone_at_night(page):
    seen = in_a_browser(page, LOOKS, width=390, dark=True)
    assert seen["width"] <= 390 and seen["inside"] and seen["lettering"] >= 12
    assert max(map(int, re.findall(r"\d+", seen["paper"]))) < 50
    values = [float(value) for value in seen["sorted"] if value]
    assert values == sorted(values, reverse=True) and len(set(values)) > 1
    return seen


def test_the_report_page(model, page):
    command("run", model, "--shape", f"{SCRIPT}=48,300", "--set", "clusters=2", "--html", page)
    text = read_on_a_phone_at_night(page)["text"]
    names = SCRIPT, "=1+1", "</td>&amp;", "no converter for EyeLike"
    for words in (*names, "would help most", "clusters = 2", "Data random", "each, of 48"):
        assert words in text


def test_a_layer_that_is_chosen_anywhere_is_marked_everywhere(model, page):
    command("compile", model, "--html", page)
    script = """
    const marked = () => all(".chosen").map(own => own.localName).sort();
    const seen = () => [marked(), one("#details h2").innerText];
    const found = [];
    click(all("#layers td button")[1]), found.push(seen());
    click(one("#strip path")), found.push(seen());
    press(one("#view"), "ArrowRight"), found.push(seen());
    press(one("#view"), "Escape");
    const closed = one("#details").hidden && !one(".chosen");
    press(one('circle[data-layers~="2"]'), "Enter"), found.push(seen());
    const before = one("#tracks").offsetWidth;
    press(one("#view"), "+");
    const width = document.documentElement.scrollWidth;
    const zoom = one("#tracks").offsetWidth / before;
    return { found, closed, width, zoom, text: one("#details").innerText };
    """
    seen = in_a_browser(page, script, width=390)
    assert seen["found"] == [[["circle", "path", "tr"], n] for n in ("=1+1", SCRIPT, "=1+1", LONG)]
    assert seen["closed"] and seen["width"] <= 390 and seen["zoom"] == pytest.approx(2, abs=0.01)
    for words in ("weights 7\N{MULTIPLICATION SIGN}900", "float32 input in DRAM", "Tiles"):
        assert words in seen["text"]


def test_two_thousand_layers(page):
    report = lite_mlu.load(mlp((8,) * 2001).model()).estimate({"x": (1, 8)})
    page.write_text(report_page(report), encoding="utf-8")
    assert page.stat().st_size < 4e6
    script = 'return all("#layers td:first-child").map(cell => cell.innerText)'
    rows = in_a_browser(page, script)
    assert len(rows) < 10 and sum(int(own.partition("\xd7")[2] or 1) for own in rows) == 2000


def test_a_model_with_its_macs_on_the_host_leads_with_that(model, page):
    command("compile", ROOT / "models" / "digits_float.onnx", "--chip", "mlu270", "--html", page)
    text = page.read_text()
    assert (
        text.index("100% of the MACs") < text.index("--precision int8") < text.index("<dt>Cycles")
    )
    assert "would help" not in text


def test_the_comparison_page(model, page):
    command("compare", model, "--precision", "bfloat16", "--html", page)
    text = read_on_a_phone_at_night(page)["text"]
    assert SCRIPT in text and "The data is random" in text


def test_the_sweep_page(model, page):
    grid = f"name={SCRIPT}", "chip=mlu370,nothing,mlu270", "clusters=2,1"
    command("sweep", model, *(word for own in grid for word in ("--vary", own)), "--html", page)
    seen = read_on_a_phone_at_night(page)
    assert [value is None for value in seen["sorted"]] == [False] * 4 + [True] * 2
    for words in (SCRIPT, "on mlu370, nothing, mlu270", "Leaves more to the host", "1.00 "):
        assert words in seen["text"]


def test_the_generation_page(page):
    command("generate", DECODER, "--prompt-tokens", 20, "--html", page)
    text = read_on_a_phone_at_night(page)["text"]
    assert "20 tokens, then 32 new ones" in text and "Tokens a second by context" in text


def test_results_show_themselves_in_a_notebook(model):
    loaded, feeds = lite_mlu.load(model), {SCRIPT: floats(4, 300)}
    results = {
        "Timeline": loaded.run(feeds).report,
        "worst first": lite_mlu.compare(loaded, feeds),
        "Pareto front": lite_mlu.sweep(loaded, {"clusters": [1]}),
        "First token": lite_mlu.estimate_generation(lite_mlu.load(DECODER), 4, 4),
    }
    for words, result in results.items():
        framed = re.fullmatch('<iframe [^<>]* srcdoc="([^"<>]*)"></iframe>', result._repr_html_())
        assert words in html.unescape(framed[1])


def test_the_focus_enters_a_layers_panel_and_returns_to_its_row(model, page):
    command("compile", model, "--html", page)
    script = """
    const [first, second] = all("#layers td button"), panel = one("#details");
    click(first), panel.scrollTop = 80;
    const scrolled = panel.scrollTop;
    click(second);
    const entered = document.activeElement === panel, top = panel.scrollTop;
    press(panel, "Escape");
    return [scrolled, top, entered, document.activeElement === second];
    """
    assert in_a_browser(page, script, width=390, height=500) == [80, 0, True, True]


def test_a_panel_names_the_traffic_and_the_headline_the_transfers(page, tmp_path):
    net = Net()
    net.Conv(
        net.input(floats(8, 3, 224, 224), "x", [8, 3, 224, 224]), floats(2, 3, 2, 2), strides=[2, 2]
    )
    onnx.save(net.model(), tmp_path / "m.onnx")
    command("compile", tmp_path / "m.onnx", "--set", "dram.bytes_per_cycle=20", "--html", page)
    script = 'click(one("#layers td button")); return [one(".verdict"), one("#details")]'
    verdict, panel = in_a_browser(page, f"{script}.map(own => own.innerText)")
    assert "Moving the inputs and outputs takes another" in verdict
    assert "reading its float32 input" in panel and "4 MiB in each of 8 clusters" in panel


@pytest.mark.parametrize("width", [390, 1280])
def test_a_deep_model_that_does_not_fit_is_folded_and_readable(page, tmp_path, width):
    config = json.loads((ROOT / "models" / "llama-8b" / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 126}))
    page.write_text(report_page(lite_mlu.estimate_step(lite_mlu.load(tmp_path), 64)), "utf-8")
    script = """
    const table = one("#layers"), names = all("#layers td button");
    table.parentElement.scrollLeft = 9999;
    const words = names.flatMap(own => [...own.childNodes].filter(node => node.data));
    const range = new Range();
    const lines = word => (range.selectNode(word), range.getClientRects().length);
    const norm = names.findIndex(own => own.innerText.includes("input_layernorm"));
    return {
      names: names.map(own => own.innerText),
      left: names[0].getBoundingClientRect().left,
      broken: words.some(word => lines(word) > 1),
      drawn: all("#strip path").length,
      stretches: one(`#strip path[data-layers="${norm}"]`).getAttribute("d").split("M").length - 1,
      caveat: one(".caveat").innerText,
    };
    """
    seen = in_a_browser(page, script, width=width)
    assert len(seen["names"]) == seen["drawn"] < 40 and page.stat().st_size < 5e5
    assert "model.layers.*.mlp.down_proj" in seen["names"] and seen["stretches"] >= 125
    assert seen["left"] > 0 and not seen["broken"] and "cards would hold it" in seen["caveat"]


def test_the_generation_page_says_where_the_model_fits(page):
    room = "--set", "dram.capacity_bytes=17500000000"
    command("generate", ROOT / "models" / "llama-8b", "--prompt-tokens", 20, *room, "--html", page)
    script = """
    const rows = all("#contexts tbody tr");
    return [rows.map(row => row.cells[3].innerText), one("pre").textContent];
    """
    verdicts, setup = in_a_browser(page, script)
    assert verdicts == ["yes", "yes", "yes", "no", "no"]
    assert json.loads(setup)["generation"]["prompt_tokens"] == 20


def test_the_dots_of_a_search_are_tapped_and_reached_by_keys(model, page):
    goal = "--minimize", "seconds", "--minimize", "watts"
    command("search", model, "--vary", "clusters=0,1,2,4", *goal, "--html", page)
    assert "Refused: " in read_on_a_phone_at_night(page)["text"]
    script = """
    const first = one('circle[tabindex="0"]'), box = first.getBoundingClientRect();
    const beside = { bubbles: true, clientX: box.x - 8, clientY: box.y };
    one("svg").dispatchEvent(new MouseEvent("click", beside));
    const tapped = one("figcaption").innerText;
    press(first, "ArrowRight");
    return [tapped, one("figcaption").innerText, document.activeElement.textContent];
    """
    tapped, reached, focused = in_a_browser(page, script, width=390)
    assert tapped.startswith("clusters = 1") and reached == focused != tapped


def test_the_page_of_a_difference(model, page, tmp_path):
    for rows in (64, 8):
        command(
            "compile", model, "--set", f"matrix.rows={rows}", "--json", tmp_path / f"{rows}.json"
        )
    command("diff", tmp_path / "64.json", tmp_path / "8.json", "--html", page)
    script = "return [document.body.innerText, document.documentElement.scrollWidth]"
    text, width = in_a_browser(page, script, width=390)
    assert SCRIPT in text and "matrix.rows\t64\t8" in text and width <= 390
