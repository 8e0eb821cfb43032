"use strict";
// Text from the trace enters the page only through textContent.

const data = JSON.parse(document.getElementById("data").textContent);
const opCount = data.ops?.site.length;
const badCounts = new Map(data.ops?.bad.map((op, index) => [op, data.ops.counts[index]]));

function add(parent, tag, className = "", text = "") {
  const child = parent.appendChild(document.createElement(tag));
  child.className = className;
  child.textContent = text;
  return child;
}

function draw(parent, tag, attributes, text = "") {
  const child = parent.appendChild(document.createElementNS("http://www.w3.org/2000/svg", tag));
  for (const [name, value] of Object.entries(attributes)) {
    child.setAttribute(name, value);
  }
  child.textContent = text;
  return child;
}

function short(value) {
  if (typeof value === "string") {
    return { nan: "NaN", inf: "Inf", "-inf": "-Inf" }[value];
  }
  const size = Math.abs(value);
  const plain = size === 0 || (size >= 1e-3 && size < 1e5);
  return plain ? String(Number(value.toPrecision(4))) : value.toExponential(1).replace(".0e", "e");
}

const OP_COLUMNS = ["Op", "Name", "Phase", "Result", "Largest", "NaN and Inf", "Scope", "Line"];

function cellsOf(op) {
  const site = data.sites[data.ops.site[op]];
  const largest = data.ops.largest[op];
  return [
    String(op),
    site.name,
    site.phase,
    data.types[data.ops.type[op]]?.text ?? "",
    largest === null ? "" : short(largest),
    badCounts.get(op) ?? "",
    site.scope,
    site.place,
  ];
}
