
// A log axis has no 0, so equal results lie on its floor.
function drawErrors(figure) {
  const rows = data.errors;
  const table = document.getElementById("aligned");
  const lines = table.querySelectorAll("tbody tr");
  const reveal = (row) => {
    table.scrollTop = lines[row].offsetTop - table.clientHeight / 2;
  };
  const errors = rows.map((row) => row.error).filter((error) => error > 0);
  const low = Math.max(Math.min(1e-7, ...errors) / 10, 1e-17);
  const plot = makePlot(figure, 220, [0, rows.length], [low, Math.max(1e-3, ...errors)], true);
  const dots = rows.map((row, at) => (row.error === null ? "" : `M${plot.x(at + 0.5)} ${plot.y(Math.max(row.error, low / 10))}h0`));
  draw(plot.svg, "path", { class: "values dots", d: dots.join("") });
  drawPhases(plot, rows.length, (at) => rows[at].phase, (_, phase) => phase);
  const first = rows.findIndex((row) => row.first);
  if (first >= 0) {
    drawMark(plot, first, rows.length, "first difference");
    reveal(first);
  }
  addLegend(figure, [["values", "the gap between the runs' results, relative to their size; on the floor where there is none"]]);
  plot.svg.addEventListener("click", (event) => {
    const share = (event.clientX - plot.svg.getBoundingClientRect().left - MARGIN.left) / plot.inner;
    reveal(Math.max(0, Math.min(rows.length - 1, Math.floor(share * rows.length))));
  });
}

document.querySelectorAll("#errors").forEach(drawErrors);
