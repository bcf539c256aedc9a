const selectors = ["left", "right"].map((id) => document.getElementById(id));
const controls = document.querySelector(".controls");
const figures = document.querySelectorAll(".frames figure");

function applyControls() {
  for (const layer of document.querySelectorAll(".layer")) {
    for (const selector of selectors) layer.classList.toggle(selector.id, layer.dataset.layer === selector.value);
  }
  for (const legend of document.querySelectorAll(".legend[data-layer]")) {
    legend.hidden = !selectors.some((selector) => selector.value === legend.dataset.layer);
  }
  for (const figure of figures) figure.style.setProperty("--split", `${figure.querySelector("input").value}%`);
}

for (const figure of figures) {
  const stack = figure.querySelector(".stack");
  const moveDivider = (event) => {
    const { left, width } = stack.getBoundingClientRect();
    figure.querySelector("input").value = (100 * (event.clientX - left)) / width;
    applyControls();
  };
  stack.addEventListener("pointerdown", (event) => {
    stack.setPointerCapture(event.pointerId);
    moveDivider(event);
  });
  stack.addEventListener("pointermove", (event) => stack.hasPointerCapture(event.pointerId) && moveDivider(event));
}

// The sticky controls would otherwise cover an element that the keyboard focuses.
new ResizeObserver(() => {
  document.documentElement.style.scrollPaddingTop = `${controls.offsetHeight + 8}px`;
}).observe(controls);

document.addEventListener("input", applyControls);
// After Back, the browser restores the controls' values without an input event.
addEventListener("pageshow", () => setTimeout(applyControls));
