// Shows the figures under the pointer. The page is whole without this.
"use strict";

function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  return power ? `${(bytes / 1024 ** power).toFixed(1)} ${"KMGT"[power - 1]}iB` : `${bytes} B`;
}

for (const plot of document.querySelectorAll(".plot")) {
  const readout = plot.querySelector("output");
  let columns;
  plot.addEventListener("pointermove", (event) => {
    columns ??= plot.dataset.readings.split(";").flatMap((run) => {
      const [count, ...figures] = run.split(",").map(Number);
      return Array(count).fill(figures);
    });
    const box = plot.getBoundingClientRect();
    const x = Math.min(Math.max((event.clientX - box.left) / box.width, 0), 0.9999);
    const [active, idle, unreleased, reserved] = columns[Math.floor(x * columns.length)];
    readout.textContent = [
      `${((x * plot.dataset.duration) / 1000).toFixed(2)} ms`,
      `active ${size(active)}`,
      `of which idle ${size(idle)}`,
      `of which unreleased ${size(unreleased)}`,
      `reserved ${size(reserved)}`,
    ].join("\n");
    readout.style.left = `${100 * x}%`;
    readout.style.transform = x > 0.5 ? "translateX(calc(-100% - 10px))" : "translateX(10px)";
    readout.hidden = false;
  });
  plot.addEventListener("pointerleave", () => (readout.hidden = true));
}
