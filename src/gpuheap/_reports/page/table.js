const MOST_TABLE_ROWS = 500;
const MOST_PARTS = 6;
const ROLES = ["parameters", "activations", "optimizer state", "gradients", "temporaries", "other"];

function holdersBy(process, moment, grouping) {
  const column = report.groupings.findIndex(([key]) => key === grouping);
  const rows = new Map();
  const add = (label, source, nbytes, blocks) => {
    if (!rows.has(label)) rows.set(label, { label, source, nbytes: 0, blocks: 0 });
    rows.get(label).nbytes += nbytes;
    rows.get(label).blocks += blocks;
  };
  for (const [origin, nbytes, blocks] of moment.holders) {
    const [, source, ...labels] = process.origins[origin];
    add(process.texts[labels[column]], process.texts[source], nbytes, blocks);
  }
  if (remainderOf(moment) > 0) add(process.remainder, "", remainderOf(moment), 0);
  return [...rows.values()].sort((a, b) => b.nbytes - a.nbytes);
}

// By role where the job trains, and else by library.
function drawSplit(process, moment) {
  const byRole = process.groupings.includes("role");
  const parts = holdersBy(process, moment, byRole ? "role" : "library").slice(0, MOST_PARTS + 1);
  const paint = (part, index) => {
    const number = byRole ? ROLES.indexOf(part.label) : index;
    return `background: var(--part-${number}, var(--plumbing))`;
  };
  byId("split").replaceChildren(
    ...parts.map((part, index) =>
      element("div", { style: `flex: ${part.nbytes}; ${paint(part, index)}` }),
    ),
  );
  byId("split-legend").replaceChildren(
    ...parts.map((part, index) => {
      const swatch = element("i", { style: paint(part, index) });
      return element("li", {}, swatch, `${part.label} `, element("b", {}, size(part.nbytes)));
    }),
  );
}

function drawTable(process, moment, { grouping, filter, order }, sortBy) {
  const title = new Map(report.groupings).get(grouping);
  const columns = [
    { key: "nbytes", title: "live", text: (row) => size(row.nbytes) },
    { key: "share", title: "share", text: (row) => share(row.nbytes, moment.nbytes) },
    { key: "blocks", title: "blocks", text: (row) => (row.blocks || "").toLocaleString("en") },
    { key: "label", title },
    ...(grouping === "line" ? [{ key: "source", title: "source" }] : []),
  ];
  const value = (row) => row[order.key === "share" ? "nbytes" : order.key];
  const names = new Intl.Collator("en", { numeric: true });
  const compare = (a, b) => (typeof a === "number" ? a - b : names.compare(a, b));
  const matches = (row) =>
    `${row.label} ${grouping === "line" ? row.source : ""}`.toLowerCase().includes(filter);
  const rows = holdersBy(process, moment, grouping)
    .filter(matches)
    .sort((a, b) => order.direction * compare(value(a), value(b)));

  const head = ({ key, title, text }) => {
    const direction = order.direction > 0 ? "ascending" : "descending";
    const ariaSort = key === order.key ? direction : null;
    const button = element("button", { onclick: () => sortBy(key, text ? -1 : 1) }, title);
    return element("th", { className: text ? "number" : "", ariaSort }, button);
  };
  const cell = (row, { key, text }) =>
    text
      ? element("td", { className: "number" }, text(row))
      : element("td", {}, element("code", {}, row[key]));
  const body = rows
    .slice(0, MOST_TABLE_ROWS)
    .map((row) => element("tr", {}, ...columns.map((column) => cell(row, column))));
  if (rows.length > MOST_TABLE_ROWS) {
    const more = `And ${rows.length - MOST_TABLE_ROWS} more, which the filter finds.`;
    body.push(element("tr", {}, element("td", { colSpan: columns.length }, more)));
  }
  byId("holders").tHead.replaceChildren(element("tr", {}, ...columns.map(head)));
  byId("holders").tBodies[0].replaceChildren(...body);
}
