
// Only the rows in view exist, so the table is as quick with a million ops as with ten.
const ROW_HEIGHT = 24;
const ROWS_IN_VIEW = 19;
const MOST_PIXELS = 8e6; // Browsers limit the height of an element.

const search = document.getElementById("search");
const onlyBad = document.getElementById("only-bad");
const opWindow = document.getElementById("op-window");
const siteWords = data.sites?.map((site) => Object.values(site).join(" ").toLowerCase());
let matches = [];
let chosenOp = data.births?.[0];

function addRow(parent, cells, className, role) {
  const row = add(parent, "div", `row ${className}`);
  row.setAttribute("role", "row");
  for (const text of cells) {
    const cell = add(row, "div", "", text);
    cell.setAttribute("role", role);
    cell.title = text;
  }
}

// How far the window scrolls for each row.
function pixelsPerRow() {
  const hiddenRows = matches.length - opWindow.clientHeight / ROW_HEIGHT;
  return hiddenRows > 0 ? (opWindow.scrollHeight - opWindow.clientHeight) / hiddenRows : ROW_HEIGHT;
}

function drawRows() {
  const position = opWindow.scrollTop / pixelsPerRow();
  const first = Math.floor(position);
  const rows = document.getElementById("op-rows");
  rows.replaceChildren();
  rows.style.transform = `translateY(${opWindow.scrollTop - (position - first) * ROW_HEIGHT}px)`;
  for (const op of matches.slice(first, first + ROWS_IN_VIEW)) {
    const marks = [badCounts.has(op) ? "bad" : "", op === chosenOp ? "chosen" : ""];
    addRow(rows, cellsOf(op), marks.join(" "), "cell");
  }
}

// Ops share their sites and types, so each of those is searched once.
function testFor(word) {
  const inSite = siteWords.map((words) => words.includes(word));
  const inType = data.types.map((type) => type.text.includes(word));
  const number = /^\d+$/.test(word) ? Number(word) : -1;
  const isOp = number >= 0 && number < opCount && search.value.trim() === word;
  return (op) =>
    isOp
      ? op === number
      : inSite[data.ops.site[op]] || inType[data.ops.type[op]] || badCounts.get(op)?.toLowerCase().includes(word);
}

function filterOps() {
  const tests = search.value.toLowerCase().split(/\s+/).filter(Boolean).map(testFor);
  matches = [];
  for (let op = 0; op < opCount; op++) {
    if ((!onlyBad.checked || badCounts.has(op)) && tests.every((test) => test(op))) {
      matches.push(op);
    }
  }
  document.getElementById("op-space").style.height = `${Math.min(matches.length * ROW_HEIGHT, MOST_PIXELS)}px`;
  document.getElementById("matches").textContent = `${matches.length} of ${opCount} ops`;
  opWindow.scrollTop = 0;
  drawRows();
}

function chooseOp(op) {
  chosenOp = op;
  search.value = "";
  onlyBad.checked = false;
  filterOps();
  opWindow.scrollTop = (op - 4) * pixelsPerRow();
  drawRows();
}

function revealOp(op) {
  chooseOp(op);
  document.getElementById("ops").scrollIntoView();
}

// The page of a run's history has no ops.
if (data.ops) {
  addRow(document.getElementById("op-head"), OP_COLUMNS, "", "columnheader");
  search.addEventListener("input", filterOps);
  onlyBad.addEventListener("change", filterOps);
  opWindow.addEventListener("scroll", drawRows);
  for (const link of document.querySelectorAll("[data-op]")) {
    link.addEventListener("click", () => chooseOp(Number(link.dataset.op)));
  }
  chooseOp(chosenOp ?? -1);
}
