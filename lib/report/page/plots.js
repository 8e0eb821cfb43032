
const MARGIN = { left: 64, right: 12, top: 24, bottom: 22 };

function addLegend(figure, entries) {
  const legend = add(figure, "div", "legend");
  for (const [className, text] of entries) {
    add(legend, "span", className && `key ${className}`, text);
  }
}

// Axes for x in [firstX, lastX] and y in [low, high]. Gives the functions that place a point.
function makePlot(figure, height, [firstX, lastX], [low, high], logarithmic) {
  const width = Math.max(figure.clientWidth, 280);
  const svg = draw(figure, "svg", { width, viewBox: `0 0 ${width} ${height}`, role: "img" });
  const scale = logarithmic ? Math.log10 : (value) => value;
  const bottom = logarithmic ? Math.floor(scale(low)) : low;
  const top = logarithmic ? Math.max(Math.ceil(scale(high)), bottom + 1) : high;
  const inner = width - MARGIN.left - MARGIN.right;
  const floor = height - MARGIN.bottom;
  const x = (value) => MARGIN.left + ((value - firstX) / (lastX - firstX || 1)) * inner;
  const level = (scaled) => floor - ((scaled - bottom) / (top - bottom || 1)) * (floor - MARGIN.top);

  const gap = logarithmic ? Math.ceil((top - bottom) / 6) : (top - bottom) / 4 || 1;
  for (let line = 0; line <= 6 && bottom + line * gap <= top + gap / 100; line++) {
    const tick = bottom + line * gap;
    const y = level(tick);
    draw(svg, "line", { class: "grid", x1: MARGIN.left, x2: width - MARGIN.right, y1: y, y2: y });
    const label = logarithmic ? `1e${tick}` : short(tick);
    draw(svg, "text", { x: MARGIN.left - 6, y: y + 4, "text-anchor": "end" }, label);
  }
  return { svg, inner, floor, x, y: (value) => Math.min(level(scale(value)), floor) };
}

function labelAxis(plot, value, text, anchor) {
  draw(plot.svg, "text", { x: plot.x(value), y: plot.floor + 16, "text-anchor": anchor }, text);
}

// One entry for each column of pixels, so that a million ops cost no more to draw than a thousand.
function summariseColumns(columnCount) {
  const columns = [];
  for (let op = 0; op < opCount; op++) {
    const column = (columns[Math.floor((op * columnCount) / opCount)] ??= { first: op, top: op });
    const largest = data.ops.largest[op];
    column.bad ||= badCounts.has(op);
    if (largest !== null) {
      column.limit = Math.min(column.limit ?? Infinity, data.types[data.ops.type[op]].limit);
      column.top = largest > (data.ops.largest[column.top] ?? -1) ? op : column.top;
    }
  }
  return columns.filter(Boolean);
}

function drawPhases(plot, count, phaseOf, labelOf) {
  let lastLabel = -Infinity;
  let previous = "";
  for (let op = 0; op < count; op++) {
    const phase = phaseOf(op);
    if (phase !== previous && plot.x(op) - lastLabel > 90 && plot.x(count) - plot.x(op) > 110) {
      lastLabel = plot.x(op);
      draw(plot.svg, "line", { class: "grid", x1: lastLabel, x2: lastLabel, y1: MARGIN.top, y2: plot.floor + 5 });
      labelAxis(plot, op, labelOf(op, phase), "start");
    }
    previous = phase;
  }
}

function drawMark(plot, op, count, text) {
  const x = plot.x(op + 0.5);
  draw(plot.svg, "line", { class: "born", x1: x, x2: x, y1: 12, y2: plot.floor });
  draw(plot.svg, "text", { class: "alarm", x, y: 9, "text-anchor": op > count * 0.9 ? "end" : "middle" }, text);
}

function drawMagnitudes(figure) {
  const columns = summariseColumns(Math.max(figure.clientWidth, 280) / 2);
  const measured = columns.filter((column) => column.limit !== undefined);
  if (measured.length === 0) {
    add(figure, "p", "muted", "No magnitudes are known for this step.");
    return;
  }
  const sizes = measured.map((column) => data.ops.largest[column.top]);
  const low = Math.max(Math.min(1, ...sizes.filter((size) => size > 0)), 1e-12);
  // The limit of float64 would flatten all else, so it is drawn only where values come near it.
  const limits = measured.map((column) => Math.min(column.limit, 3.5e38));
  const high = Math.max(...sizes, ...limits);
  const plot = makePlot(figure, 220, [0, opCount], [low, high], true);
  drawPhases(plot, opCount, (op) => data.sites[data.ops.site[op]].phase, (op, phase) => `${op} ${phase}`);

  const paths = { values: "", limit: "", nonfinite: "" };
  const span = Math.max(plot.inner / columns.length, 1);
  for (const column of columns) {
    const x = plot.x(column.first);
    if (column.limit !== undefined) {
      paths.values += `M${x + span / 2} ${plot.y(data.ops.largest[column.top])}h0`;
      paths.limit += column.limit <= high ? `M${x} ${plot.y(column.limit)}h${span}` : "";
    }
    paths.nonfinite += column.bad ? `M${x + span / 2} ${MARGIN.top - 9}v6` : "";
  }
  for (const [name, d] of Object.entries(paths)) {
    draw(plot.svg, "path", { class: name === "values" ? "values dots" : name, d });
  }
  for (const op of data.births) {
    drawMark(plot, op, opCount, `op ${op}`);
  }

  const types = new Map(data.types.filter((type) => type.limit).map((type) => [type.dtype, type.limit]));
  const named = [...types].map(([dtype, limit]) => `${dtype} ${limit < 1e5 ? limit : short(limit)}`);
  addLegend(figure, [
    ["values", "largest finite magnitude"],
    ["limit", `limit (${named.join(", ")})`],
    ...(paths.nonfinite ? [["nonfinite", "holds NaN or Inf"]] : []),
  ]);
  const readout = add(figure, "div", "readout muted", "Point at an op, and click to find it in the table.");
  const opAt = (event) => {
    const share = (event.clientX - plot.svg.getBoundingClientRect().left - MARGIN.left) / plot.inner;
    return (columns.findLast((column) => column.first <= share * opCount) ?? columns[0]).top;
  };
  plot.svg.addEventListener("pointermove", (event) => {
    readout.textContent = cellsOf(opAt(event)).filter(Boolean).join(" · ");
  });
  plot.svg.addEventListener("click", (event) => revealOp(opAt(event)));
}

function drawMap(figure, map) {
  const fitted = (room, cells) => Math.max(2, Math.min(20, Math.floor(room / cells)));
  const [across, down] = [fitted(figure.clientWidth, map.width), fitted(192, map.height)];
  const [width, height] = [map.width * across, map.height * down];
  const svg = draw(figure, "svg", { width, viewBox: `0 0 ${width} ${height}`, role: "img" });
  const columns = map.shape.at(-1) ?? 1;
  const rows = map.shape.reduce((product, length) => product * length, 1) / columns;
  const range = (cell, cells, length) => {
    const [first, last] = [Math.ceil((cell * length) / cells), Math.ceil(((cell + 1) * length) / cells) - 1];
    return first === last ? first : `${first} to ${last}`;
  };
  const size = { width: across > 3 ? across - 1 : across, height: down > 3 ? down - 1 : down };
  map.cells.forEach((classes, cell) => {
    const [row, column] = [Math.floor(cell / map.width), cell % map.width];
    const kind = ["nan", "posinf", "neginf"].find((_, bit) => classes & (1 << bit)) ?? "finite";
    const box = draw(svg, "rect", { class: kind, x: column * across, y: row * down, ...size });
    if (classes) {
      const place = `row ${range(row, map.height, rows)}, column ${range(column, map.width, columns)}`;
      draw(box, "title", {}, place);
    }
  });
  const layout = map.shape.length > 1 ? "across: the last axis; down: the others" : "";
  addLegend(figure, [["nan", "NaN"], ["posinf", "+Inf"], ["neginf", "-Inf"], ["", layout]]);
}

for (const figure of document.querySelectorAll("[data-map]")) {
  drawMap(figure, data.maps[figure.dataset.map]);
}
document.querySelectorAll("#magnitudes").forEach(drawMagnitudes);
