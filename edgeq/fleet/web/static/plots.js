// Draws each element that has `data-plot`, which holds a `Plot` of charts.py.

const drawn = new WeakMap();
const HEIGHT = 220;
const DASHES = [[], [8, 5], [2, 4]]; // for releases that share a colour
const UNITS = {
  ms: (value) => `${+value.toPrecision(3)} ms`,
  share: (value) => `${+(100 * value).toFixed(1)}%`,
  calls: (value) => value.toLocaleString("en"),
  time: (value) => new Date(1000 * value).toISOString().slice(0, 16).replace("T", " "),
};

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(name);
const writer = (unit) => (_, value) => (value == null ? "-" : UNITS[unit](value));

function axis(unit, more) {
  const line = { stroke: () => colour("--line"), width: 1 };
  const values = (_, marks) => marks.map((mark) => (mark == null ? "" : UNITS[unit](mark)));
  return { stroke: () => colour("--muted"), grid: line, ticks: line, values, ...more };
}

function options(plot, width) {
  const timed = plot.x_unit === "time";
  const dates = (_, marks) => marks.map((mark) => UNITS.time(mark).split(" ").reverse().join(" UTC\n"));
  const roundMarks = (_, marks) => marks.map((mark) => (/^[125]/.test(mark.toExponential(0)) ? mark : null));
  const look = timed ? { points: { show: true, size: 5 } } : { points: { show: false }, paths: uPlot.paths.bars() };
  return {
    width,
    height: HEIGHT,
    padding: [10, 36, 0, 0],
    tzDate: (seconds) => uPlot.tzDate(new Date(1000 * seconds), "Etc/UTC"),
    cursor: { drag: { x: false } },
    scales: {
      x: timed ? {} : { time: false, distr: 3 },
      y: { range: (_, low, high) => (plot.y_unit === "share" ? [Math.max(low - 0.02, 0), 1] : [0, 1.1 * high]) },
    },
    axes: [axis(plot.x_unit, timed ? { values: dates, space: 90 } : { filter: roundMarks }), axis(plot.y_unit, { size: 66 })],
    series: [
      { label: timed ? "UTC" : "Latency", value: writer(plot.x_unit) },
      ...plot.series.map(({ release }) => {
        const stroke = () => colour(`--series-${release % 8}`), dash = DASHES[(release >> 3) % 3];
        const label = release ? `#${release}` : "unknown release";
        return { label, stroke, fill: timed ? null : stroke, width: 2, dash, value: writer(plot.y_unit), ...look };
      }),
    ],
  };
}

export function drawPlots() {
  for (const element of document.querySelectorAll("[data-plot]")) {
    const plot = JSON.parse(element.dataset.plot), data = [plot.x, ...plot.series.map((each) => each.y)];
    const shape = `${element.clientWidth} ${plot.series.map((each) => each.release)}`;
    const old = drawn.get(element);
    if (old?.shape === shape) {
      old.chart.setData(data);
    } else {
      old?.chart.destroy();
      drawn.set(element, { shape, chart: new uPlot(options(plot, element.clientWidth), data, element) });
    }
  }
}

addEventListener("resize", drawPlots);
