// Choosing a layer in the table, the timeline or the roofline, and zooming the timeline.
const byId = id => document.getElementById(id);
const layers = JSON.parse(byId("layer-data").textContent);
const [view, tracks, panel] = ["view", "tracks", "details"].map(byId);
const cycles = Number(tracks.dataset.cycles);
const MOST_ZOOM = 64;
const PIXELS_PER_TICK = 90;
let zoom = 1;
let chosen = -1;
let opener = null; // which gets the focus back

const rowsOf = element => element.dataset.layers.split(" ").map(Number);
const share = value => `${100 * value / cycles}%`;

function element(kind, ...children) {
  const made = document.createElement(kind);
  made.append(...children);
  return made;
}

function choose(row) {
  chosen = row;
  for (const old of document.querySelectorAll(".chosen")) old.classList.remove("chosen");
  const layer = layers[row];
  panel.hidden = byId("span").hidden = !layer;
  if (!layer) return;
  for (const mark of document.querySelectorAll(`[data-layers~="${row}"]`)) mark.classList.add("chosen");
  Object.assign(byId("span").style, { left: share(layer.start), width: share(layer.end - layer.start) });
  panel.querySelector("h2").textContent = layer.name;
  panel.querySelector("dl").replaceChildren(
    ...layer.facts.map(([label, text]) => element("div", element("dt", label), element("dd", text))));
  panel.scrollTop = 0;
  const centre = (layer.start + layer.end) / 2 / cycles;
  if (Math.abs(centre - middle()) > 0.5 / zoom) zoomTo(zoom, centre);
}

function drawTicks() {
  const least = Math.max(cycles * PIXELS_PER_TICK / tracks.offsetWidth, 1);
  const step = [1, 2, 5, 10].map(m => m * 10 ** Math.floor(Math.log10(least))).find(own => own >= least);
  const format = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 5 });
  const ticks = [];
  for (let at = 0; at + least / 2 < cycles; at += step) {
    ticks.push(element("span", format.format(at)));
    ticks.at(-1).style.left = share(at);
  }
  byId("ticks").replaceChildren(...ticks);
}

const middle = () => (view.scrollLeft + view.clientWidth / 2) / tracks.offsetWidth;

function zoomTo(wanted, centre = middle()) {
  zoom = Math.min(Math.max(wanted, 1), MOST_ZOOM);
  tracks.style.width = `${100 * zoom}%`;
  view.scrollLeft = centre * tracks.offsetWidth - view.clientWidth / 2;
  drawTicks();
}

// A dot that stands for several layers gives the next of them each time.
function pick(target) {
  const rows = rowsOf(target);
  choose(rows[(rows.indexOf(chosen) + 1) % rows.length]);
  opener = target.querySelector("button") ?? (target.matches("circle") ? target : view);
  panel.focus({ preventScroll: true });
}

const actions = {
  in: () => zoomTo(zoom * 2),
  out: () => zoomTo(zoom / 2),
  close() {
    if (panel.contains(document.activeElement)) opener?.focus({ preventScroll: true });
    choose(-1);
  },
  next: () => choose(Math.min(chosen + 1, layers.length - 1)),
  previous: () => choose(Math.max(chosen - 1, 0)),
  table: () => document.querySelector("tr.chosen button").focus(),
  timeline() {
    const { start, end } = layers[chosen];
    zoomTo(cycles / (end - start) / 3, (start + end) / 2 / cycles);
    view.focus();
  },
};
const timelineKeys = { ArrowRight: "next", ArrowLeft: "previous", "+": "in", "=": "in", "-": "out" };

document.addEventListener("click", ({ target }) => {
  const marked = target.closest("[data-layers]");
  if (marked) pick(marked);
  actions[target.dataset.action]?.();
});
document.addEventListener("keydown", event => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "Escape") actions.close();
  else if (event.target === view && event.key in timelineKeys) actions[timelineKeys[event.key]]();
  else if (event.target.matches("circle") && ["Enter", " "].includes(event.key)) pick(event.target);
  else return;
  event.preventDefault();
});
addEventListener("resize", drawTicks);
drawTicks();
