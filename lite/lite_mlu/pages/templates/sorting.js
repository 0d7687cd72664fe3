for (const button of document.querySelectorAll("th button")) {
  button.addEventListener("click", () => {
    const header = button.parentElement;
    const body = header.closest("table").tBodies[0];
    const descending = header.getAttribute("aria-sort") !== "descending";
    for (const other of header.parentElement.cells) other.removeAttribute("aria-sort");
    header.setAttribute("aria-sort", descending ? "descending" : "ascending");
    const cell = row => row.cells[header.cellIndex];
    const order = (a, b) => "value" in a.dataset && "value" in b.dataset
      ? a.dataset.value - b.dataset.value
      : a.textContent.localeCompare(b.textContent, undefined, { numeric: true });
    const rows = [...body.querySelectorAll("tr:not(.refused)")];
    body.prepend(...rows.sort((a, b) => order(cell(a), cell(b)) * (descending ? -1 : 1)));
  });
}
