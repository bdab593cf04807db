const state = {
  process: report.focus,
  moment: report.processes[report.focus].first,
  zoom: [],
  allFrames: false,
  grouping: "line",
  filter: "",
  order: { key: "nbytes", direction: -1 },
};

function sortBy(key, firstDirection) {
  const direction = key === state.order.key ? -state.order.direction : firstDirection;
  update({ order: { key, direction } });
}

function chooseNearest(seconds) {
  const distances = report.processes[state.process].moments.map((moment) =>
    Math.abs(moment.seconds - seconds),
  );
  update({ moment: distances.indexOf(Math.min(...distances)) });
}

function drawControls(process, moment) {
  for (const section of document.querySelectorAll("[data-process]")) {
    section.hidden = Number(section.dataset.process) !== state.process;
  }
  for (const button of document.querySelectorAll("[data-chooses]")) {
    button.ariaPressed = String(Number(button.dataset.chooses) === state.process);
  }
  const when = `${moment.title ? `${moment.title}, ` : ""}${moment.seconds.toFixed(3)} s`;
  byId("moment").textContent = `Who holds ${size(moment.nbytes)} at ${when}`;
  Object.assign(byId("slider"), { max: process.moments.length - 1, value: state.moment });
  byId("named-moments").replaceChildren(
    ...process.moments.flatMap(({ title }, index) =>
      title ? [toggle(title, index === state.moment, () => update({ moment: index }))] : [],
    ),
  );
  byId("groupings").replaceChildren(
    ...report.groupings
      .filter(([key]) => process.groupings.includes(key))
      .map(([key, title]) => toggle(title, key === state.grouping, () => update({ grouping: key }))),
  );
}

function update(changes) {
  Object.assign(state, changes);
  const process = report.processes[state.process];
  const moment = process.moments[state.moment];
  if (!process.groupings.includes(state.grouping)) state.grouping = "line";
  drawControls(process, moment);
  drawSplit(process, moment);
  drawTable(process, moment, state, sortBy);
  if (!window.Plotly) return Promise.resolve();
  return Promise.all([
    drawTimeline(process, moment),
    drawFlame(process, moment, state.allFrames, state.zoom),
  ]);
}

function listenToCharts() {
  byId("timeline").on("plotly_click", (event) => chooseNearest(event.points[0].x));
  byId("flame").on("plotly_icicleclick", (event) => {
    update({ zoom: JSON.parse(event.points[0].customdata) });
    // Plotly's own zoom would only enlarge, and leave out the frames that were too narrow to draw.
    return false;
  });
}

update({}).then(() => {
  if (window.Plotly) listenToCharts();
  byId("slider").oninput = (event) => update({ moment: Number(event.target.value) });
  byId("all-frames").onchange = (event) => update({ allFrames: event.target.checked, zoom: [] });
  byId("filter").oninput = (event) => update({ filter: event.target.value.toLowerCase() });
  for (const button of document.querySelectorAll("[data-chooses]")) {
    const process = Number(button.dataset.chooses);
    button.onclick = () => update({ process, moment: report.processes[process].first, zoom: [] });
  }
  matchMedia("(prefers-color-scheme: dark)").onchange = () => update({});
  addEventListener("resize", () => update({}));
  document.body.dataset.ready = "";
});
