// A dot that stands for no layer says its figures below its plot, when it is tapped or has the focus.
for (const figure of document.querySelectorAll("figure.plot:has(circle:not([data-layers]))")) {
  const dots = [...figure.querySelectorAll("circle")];
  const reading = Object.assign(document.createElement("figcaption"), { className: "note", ariaLive: "polite" });
  figure.append(reading);
  const read = dot => {
    for (const other of dots) other.classList.toggle("chosen", other === dot);
    reading.textContent = dot.textContent;
  };
  const FINGER = 24; // pixels
  const distance = (dot, { clientX, clientY }) => {
    const box = dot.getBoundingClientRect();
    return Math.hypot(box.x + box.width / 2 - clientX, box.y + box.height / 2 - clientY);
  };
  figure.addEventListener("click", event => {
    const nearest = dots.reduce((a, b) => distance(b, event) < distance(a, event) ? b : a);
    if (distance(nearest, event) < FINGER) read(nearest);
  });
  figure.addEventListener("focusin", ({ target }) => read(target));
  // A plot is one stop for Tab, and the arrow keys go through its dots from left to right.
  dots.sort((a, b) => parseFloat(a.getAttribute("cx")) - parseFloat(b.getAttribute("cx")));
  dots.forEach((dot, place) => dot.tabIndex = place ? -1 : 0);
  figure.addEventListener("keydown", event => {
    const next = dots[dots.indexOf(event.target) + { ArrowRight: 1, ArrowLeft: -1 }[event.key]];
    if (!next) return;
    event.preventDefault();
    next.focus();
    read(next);
  });
}
