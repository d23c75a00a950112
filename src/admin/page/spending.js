// Spending over time, as bars. A bar opens its own part of the period.

/** @import { Point, Summary } from "./api.d.ts" */
/**
 * @typedef {object} Measure
 * @property {string} label
 * @property {(point: Point) => number} own
 * @property {(point: Point) => number} [overhead]
 * @property {format.Format} write
 */

import { byId, html, placeholder, show, showTabs, svg, swatch } from "./dom.js";
import * as format from "./format.js";
import { withPeriod } from "./period.js";
import { changed, go, isOnePayer, param } from "./view.js";

const MARGIN = { left: 68, right: 6, top: 14, bottom: 20 };
const LABEL_WIDTH = 72;
const MAX_BAR_WIDTH = 56;
/** How each step is named on the axis. @type {Record<Summary["series"]["step"], Intl.DateTimeFormatOptions>} */
const LABELS = {
  quarter_hour: { timeStyle: "short" },
  hour: { timeStyle: "short" },
  day: { day: "numeric", month: "short" },
  month: { month: "short", year: "numeric" },
  year: { year: "numeric" },
};

/** @type {Summary | undefined} */
let latest;
/** The index of the bar that is pointed at, if any. @type {number | null} */
let cursor = null;

/** Those that the period has, by their name in the address. @type {(summary: Summary) => Map<string, Measure>} */
function measures({ totals: { currency, charge } }) {
  /** @type {format.Format} */
  const money = (amount) => format.money(amount, currency);
  /** @type {Map<string, Measure>} */
  const all = new Map();
  if (currency)
    all.set("cost", { label: "Cost", own: (p) => p.cost ?? 0, overhead: (p) => p.overhead_cost, write: money });
  if (currency && charge !== null) all.set("charge", { label: "Charged", own: (p) => p.charge ?? 0, write: money });
  all.set("energy", {
    label: "Energy",
    own: (p) => p.energy_joules,
    overhead: (p) => p.overhead_energy_joules,
    write: format.joules,
  });
  all.set("carbon", {
    label: "Carbon",
    own: (p) => p.carbon_g_co2eq,
    overhead: (p) => p.overhead_carbon_g_co2eq,
    write: format.grams,
  });
  return all.set("requests", { label: "Requests", own: (p) => p.requests, write: format.count });
}

/** @type {(summary: Summary, measure: Measure) => SVGElement} */
function chart({ series: { step, points }, time_zone: timeZone }, { own, overhead, write }) {
  const { clientWidth: width, clientHeight: height } = byId("bars");
  const [right, slot] = [width - MARGIN.right, (width - MARGIN.left - MARGIN.right) / points.length];
  const ends = points.flatMap((point) => [own(point), own(point) + Math.max(overhead?.(point) ?? 0, 0)]);
  // A tariff can be negative.
  const [lowest, highest] = [Math.min(0, ...ends), Math.max(0, ...ends) * 1.04];
  const range = highest - lowest || 1;
  const tick = Math.max(format.axisStep(range), write === format.count ? 1 : 0);
  /** @type {(value: number) => number} */
  const y = (value) => MARGIN.top + (1 - (value - lowest) / range) * (height - MARGIN.top - MARGIN.bottom);

  const parts = [];
  for (let line = Math.ceil(lowest / tick) + 0; line * tick <= highest; line++) {
    const [level, anchor] = [y(line * tick), { x: MARGIN.left - 8, "text-anchor": "end" }];
    parts.push(
      svg("line", { class: "grid", x1: MARGIN.left, x2: right, y1: level, y2: level }),
      svg("text", { ...anchor, y: level + 4 }, write(line * tick)),
    );
  }
  for (const [index, point] of points.entries()) {
    const [middle, thickness] = [MARGIN.left + (index + 0.5) * slot, Math.min(slot * 0.78, MAX_BAR_WIDTH)];
    /** @type {(from: number, to: number, kind: string) => SVGElement} */
    const bar = (from, to, kind) =>
      svg("rect", {
        class: kind,
        x: middle - thickness / 2,
        width: thickness,
        y: Math.min(y(from), y(to)),
        height: Math.abs(y(from) - y(to)),
      });
    if (index === cursor) {
      const place = { x: middle - slot / 2, width: slot, y: MARGIN.top, height: y(lowest) - MARGIN.top };
      parts.push(svg("rect", { class: "pointed", ...place }));
    }
    parts.push(bar(own(point), ends[2 * index + 1], "overhead"), bar(0, own(point), "own"));
    if (index % Math.ceil(LABEL_WIDTH / slot) === 0 && middle < width - LABEL_WIDTH / 3) {
      const label = format.date(point.since, { timeZone, ...LABELS[step] });
      parts.push(svg("text", { x: middle, y: height - 4, "text-anchor": "middle" }, label));
    }
  }
  return svg("svg", { width, height, "aria-hidden": "true" }, ...parts);
}

/** @type {(point: Point, summary: Summary) => string} */
function describe({ since }, { series: { step }, time_zone: timeZone }) {
  if (step === "day") return format.date(since, { timeZone, dateStyle: "medium" });
  return step.endsWith("hour")
    ? `from ${format.moment(since, timeZone)}`
    : format.date(since, { timeZone, ...LABELS[step] });
}

/** @type {(summary: Summary | undefined, error?: string) => void} */
export function drawSpending(summary, error) {
  latest = summary;
  if (!summary) {
    show("measures");
    show("bar-legend");
    return show("bars", placeholder(error));
  }
  const [all, { points, step }] = [measures(summary), summary.series];
  const [key, chosen] = [...all].find(([key]) => key === param("chart")) ?? [...all][0];
  const measure = isOnePayer() ? { ...chosen, overhead: undefined } : chosen;
  showTabs(
    "measures",
    [...all].map(([own, { label }]) => [label, changed({ chart: own }), own === key]),
  );
  // It has no width while it is hidden.
  show("bars", byId("bars").clientWidth > MARGIN.left + MARGIN.right && chart(summary, measure));

  const point = cursor === null ? undefined : points[cursor];
  /** @type {(label: string, colour: string, figure?: (point: Point) => number) => HTMLElement | undefined} */
  const entry = (label, colour, figure) =>
    figure && html("li", {}, swatch(colour), label, point && html("span", {}, measure.write(figure(point))));
  show(
    "bar-legend",
    entry("requests", "var(--accent)", measure.own),
    entry("overhead", "var(--idle)", measure.overhead),
    html(
      "li",
      { class: "when" },
      point ? describe(point, summary) : `by ${step.replace("_", " ")}; choose a bar to open it`,
    ),
  );
  const slider = {
    valuemin: 0,
    valuemax: Math.max(points.length - 1, 0),
    valuenow: cursor ?? 0,
    valuetext: point ? `${describe(point, summary)}: ${measure.write(measure.own(point))}` : "no bar is chosen",
  };
  for (const [name, value] of Object.entries(slider)) byId("bars").setAttribute(`aria-${name}`, String(value));
}

/** @param {number | null} index */
function point(index) {
  const last = (latest?.series.points.length ?? 0) - 1;
  cursor = index === null ? null : Math.max(0, Math.min(Math.floor(index), last));
  if (latest) drawSpending(latest);
}

/** Goes to the part of the period that the cursor's bar counts. */
function open() {
  const bar = cursor === null ? undefined : latest?.series.points[cursor];
  if (!bar || !latest) return;
  const since = latest.since && Date.parse(latest.since) > Date.parse(bar.since) ? latest.since : bar.since;
  const until = latest.until && Date.parse(latest.until) < Date.parse(bar.until) ? latest.until : bar.until;
  cursor = null;
  go(changed(withPeriod({ period: "times", since, until })));
}

export function watchSpending() {
  const element = byId("bars");
  /** @param {MouseEvent} event */
  function follow(event) {
    const { left, width } = element.getBoundingClientRect();
    const part = (event.clientX - left - MARGIN.left) / (width - MARGIN.left - MARGIN.right);
    point(part * (latest?.series.points.length ?? 0));
  }
  element.addEventListener("pointermove", follow);
  element.addEventListener("click", (event) => {
    follow(event);
    open();
  });
  element.addEventListener("keydown", (event) => {
    if (event.key === "Enter") return open();
    const move = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity }[event.key];
    if (move === undefined) return;
    event.preventDefault();
    point((cursor ?? latest?.series.points.length ?? 0) + move);
  });
  for (const leaving of ["pointerleave", "blur"]) element.addEventListener(leaving, () => point(null));
  new ResizeObserver(() => point(cursor)).observe(element);
}
