
// Lines are told apart by this many colours.
const LINE_COLOURS = 6;

// Of a curve in the report's JSON, the pairs of step and value within some steps.
function pointsOf(curve, [first, last]) {
  const points = curve.steps.map((step, index) => [step, curve.values[index]]);
  return points.filter(([step]) => step >= first && step <= last);
}

const isFinitePoint = ([, value]) => typeof value === "number";

// The lowest and the highest point in each column of pixels, so that no extreme is lost.
function pathOf(plot, points) {
  const columns = new Map();
  for (const point of points.filter(isFinitePoint)) {
    const column = Math.round(plot.x(point[0]));
    const [low, high] = columns.get(column) ?? [point, point];
    columns.set(column, [point[1] < low[1] ? point : low, point[1] > high[1] ? point : high]);
  }
  const kept = [...columns.values()].flatMap((pair) => [...new Set(pair)].sort((a, b) => a[0] - b[0]));
  return kept.length === 0 ? "" : `M${kept.map(([step, value]) => `${plot.x(step)} ${plot.y(value)}`).join("L")}h0`;
}

function drawMarks(plot, lines, events) {
  const marks = new Map(events.map((event) => [Math.round(plot.x(event.step)), event.kind]));
  for (const [step, value] of lines.flatMap((line) => line.points.filter((point) => !isFinitePoint(point)))) {
    marks.set(Math.round(plot.x(step)), short(value));
  }
  let lastLabel = Infinity;
  for (const [x, text] of [...marks].sort((a, b) => b[0] - a[0])) {
    draw(plot.svg, "line", { class: "born", x1: x, x2: x, y1: 16, y2: plot.floor });
    if (lastLabel - x > 50) {
      lastLabel = x;
      draw(plot.svg, "text", { class: "alarm", x, y: 12, "text-anchor": "end" }, text);
    }
  }
}

// The highest point near the pointer, so that a spike one step wide can be hit.
function addReadout(figure, plot, lines) {
  const readout = add(figure, "div", "readout muted");
  plot.svg.addEventListener("pointermove", (event) => {
    const x = event.clientX - plot.svg.getBoundingClientRect().left;
    let best = null;
    for (const line of lines) {
      for (const [step, value] of line.points) {
        const distance = Math.max(Math.abs(plot.x(step) - x), 2);
        const height = typeof value === "number" ? value : Infinity;
        if (!best || distance < best.distance || (distance === best.distance && height > best.height)) {
          best = { distance, height, step, value, name: line.name };
        }
      }
    }
    readout.textContent = [`step ${best.step}`, best.name, short(best.value)].filter(Boolean).join(" · ");
  });
}

function drawLines(figure, lines, steps, events) {
  const values = lines.flatMap((line) => line.points.filter(isFinitePoint).map(([, value]) => value));
  const low = values.reduce((least, value) => Math.min(least, value), values[0] ?? 0);
  const high = values.reduce((most, value) => Math.max(most, value), low);
  const plot = makePlot(figure, 160, steps, [low, high], low > 0 && high > 100 * low);
  labelAxis(plot, steps[0], `step ${steps[0]}`, "start");
  if (steps[1] > steps[0]) {
    labelAxis(plot, steps[1], `step ${steps[1]}`, "end");
  }
  drawMarks(plot, lines, events);
  const styleOf = (index) => (index < LINE_COLOURS ? `values line-${index}` : "values others");
  for (const [index, line] of [...lines.entries()].reverse()) {
    draw(plot.svg, "path", { class: styleOf(index), d: pathOf(plot, line.points) });
  }
  if (lines[0].name) {
    const more = lines.length > LINE_COLOURS ? [["others", `${lines.length - LINE_COLOURS} more`]] : [];
    addLegend(figure, [...lines.slice(0, LINE_COLOURS).map((line, index) => [`line-${index}`, line.name]), ...more]);
  }
  addReadout(figure, plot, lines);
}

// Pairs of a title and its named curves. The ranks that left the others come first.
function figuresOf(watcher, events, moves) {
  const left = events.flatMap((event) => event.left_first?.ranks ?? []);
  const ranks = [...watcher.ranks].sort((a, b) => left.includes(b.rank) - left.includes(a.rank));
  const titleOf = (measure) => measure[0].toUpperCase() + measure.slice(1).replace("_", " ");
  const measures = Object.entries(watcher.measures).map(([measure, curve]) => [
    titleOf(measure),
    measure === "loss" && ranks.length > 0 ? ranks.map(({ rank, loss }) => [`rank ${rank}`, loss]) : [["", curve]],
  ]);
  const moved = moves.map((move) => [
    `${titleOf(move.measure)} of those that moved`,
    move.parameters.map(({ name, norm }) => [name, norm]),
  ]);
  return [...moved, ...measures];
}

// The element names a watcher, for all its steps, or an event, for those that led to it.
function drawHistory(element) {
  const run = data.runs[element.dataset.run];
  const event = run.events[element.dataset.event];
  const index = event?.watcher ?? Number(element.dataset.watcher);
  const watcher = run.watchers[index];
  const steps = event ? [event.lead_up_from, event.step] : [watcher.first_step, watcher.last_step];
  const events = run.events.filter((each) => each.watcher === index && each.step >= steps[0] && each.step <= steps[1]);
  // All figures come first, so that each knows its width.
  const figures = figuresOf(watcher, events, event?.moves ?? []).flatMap(([title, curves]) => {
    const lines = curves.map(([name, curve]) => ({ name, points: pointsOf(curve, steps) }));
    if (lines.every((line) => line.points.length === 0)) {
      return [];
    }
    const figure = add(element, "figure");
    add(figure, "figcaption", "", title);
    return [[figure, lines]];
  });
  for (const [figure, lines] of figures) {
    drawLines(figure, lines, steps, events);
  }
}

document.querySelectorAll("[data-run]").forEach(drawHistory);
