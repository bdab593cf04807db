const MOST_OTHER_PROCESSES = 32;

function drawTimeline(process, moment) {
  const others = report.processes.filter((each) => each !== process).slice(0, MOST_OTHER_PROCESSES);
  const power = unitOf(Math.max(...process.live.nbytes, ...process.held.nbytes));
  const trace = (name, series, line, more) => ({
    name: plain(name),
    x: series.seconds,
    y: series.nbytes.map((nbytes) => nbytes / 1024 ** power),
    text: series.nbytes.map(size),
    hovertemplate: "%{text} at %{x:.3f} s",
    mode: "lines",
    line: { shape: "hv", width: 1.2, ...line },
    ...more,
  });
  const own = others.length ? `${process.name}, ` : "";
  const traces = [
    ...others.map((other, index) =>
      trace(other.name, other.live, { color: colour(`part-${1 + (index % 5)}`), width: 1 }),
    ),
    trace(`${own}held`, process.held, { color: colour("held"), dash: "dot", width: 1.5 }),
    trace(
      `${own}live`,
      process.live,
      { color: colour("live") },
      { fill: "tozeroy", fillcolor: colour("live-area") },
    ),
  ];
  const rule = (x, name) => ({
    type: "line",
    x0: x,
    x1: x,
    yref: "paper",
    y0: 0,
    y1: 1,
    line: { color: colour(name), width: 1.5 },
  });
  const axis = { gridcolor: colour("rule"), zerolinecolor: colour("rule"), automargin: true, ticklabelstandoff: 6 };
  const layout = themed({
    height: 220,
    margin: { l: 0, r: 0, t: 4, b: 24 },
    xaxis: { ...axis, ticksuffix: " s", showgrid: false, exponentformat: "none" },
    yaxis: { ...axis, ticksuffix: ` ${UNITS[power]}`, rangemode: "tozero", fixedrange: true },
    legend: { traceorder: "reversed" },
    hovermode: "closest",
    hoverdistance: -1,
    shapes: [...process.refusals.map((x) => rule(x, "error")), rule(moment.seconds, "text")],
    uirevision: process.name,
  });
  return Plotly.react("timeline", traces, layout, PLOT_OPTIONS);
}
