// The top of a view: where it is, whose requests it counts, and over what time.

/** @import { Receipt, Summary } from "./api.d.ts" */
/** @import { Child } from "./dom.js" */
/** @import { Changes } from "./view.js" */

import { html, name, show } from "./dom.js";
import { clock, moment } from "./format.js";
import { choice, withPeriod } from "./period.js";
import { changed, keeping, narrowed, PERIOD, param } from "./view.js";

/** @typedef {[label: string, href: string]} Crumb */

/** What a crumb keeps, so that going up shows the same slice of a larger whole. */
const KEPT = [...PERIOD, "instance", "model"];

/** The steps from the top to a payer. @type {(parents: string[], payer: Changes, more?: Changes) => Crumb[]} */
function trail(parents, { department, tenant, user }, more = {}) {
  /** @type {(label: string | null | undefined, changes: Changes) => Crumb[]} */
  const crumb = (label, changes) => (label == null ? [] : [[label, keeping(KEPT, { ...more, ...changes })]]);
  const departments = [...parents.toReversed(), ...(tenant == null ? [department] : [])];
  return [
    ...crumb("All usage", {}),
    ...departments.flatMap((department) => crumb(department, { department })),
    ...crumb(tenant, { department, tenant }),
    ...crumb(user === "" ? "(no user)" : user, { department, tenant, user }),
  ];
}

/** @type {(crumbs: Crumb[]) => void} */
const drawCrumbs = (crumbs) => show("crumbs", ...crumbs.map(([label, href]) => html("a", { href }, name(label))));

/** A filter that a click removes. @type {(key: string) => Child} */
function chip(key) {
  const [value, href] = [param(key), narrowed({ [key]: null })];
  const attributes = { class: "chip", href, title: "Remove this filter" };
  return value !== undefined && html("a", attributes, `${key} `, name(value || null));
}

/** @type {(summary: Summary) => Child[]} */
function dates({ since, until, read_at, in_service_since, time_zone: zone }) {
  const first = since ?? in_service_since;
  const start = first && (!until || first < until) ? `${moment(first, zone)} to ` : "Up to ";
  const fixed = changed(withPeriod({ period: "times", since, until: until ?? read_at }));
  const title = "An address for these exact times, which shows the same figures later";
  const isMoving = !["custom", "times"].includes(choice()) || !until;
  return [
    `${start}${moment(until ?? read_at, zone)} · ${zone}`,
    ...(isMoving ? [" · ", html("a", { href: fixed, title }, "Link to these times")] : []),
  ];
}

/** Returns the view's title. @type {(summary: Summary | undefined, isLoading: boolean) => string} */
export function drawUsageHeading(summary, isLoading) {
  const payer = { department: param("department"), tenant: param("tenant"), user: param("user") };
  const crumbs = trail(summary?.parents ?? [], payer);
  const [title] = crumbs.pop() ?? [""];
  const kind = Object.entries(payer).findLast(([, value]) => value !== undefined)?.[0];
  // The summary brings the departments, which would take the place of a link that is about to be chosen.
  drawCrumbs(summary ? crumbs : crumbs.slice(0, 1));
  show(
    "title",
    name(title),
    kind && html("small", {}, kind === "department" ? "with all tenants under it" : kind),
    chip("instance"),
    chip("model"),
  );
  show("dates", ...(summary ? dates(summary) : [isLoading && "Loading…"]));
  return title;
}

/** @type {(receipt: Receipt | undefined, zone: string) => string} */
export function drawReceiptHeading(receipt, zone) {
  const day = receipt && clock(receipt.ended_at, zone).slice(0, 10);
  // A receipt that was found by its id can be of any age, so the way up from it leads to its own day.
  const period = PERIOD.some(param) ? {} : { period: "custom", from: day, to: day };
  const payer = { tenant: receipt?.tenant, user: receipt?.user };
  const [top, ...rest] = trail(receipt?.parents ?? [], payer, period);
  drawCrumbs([[top[0], keeping(KEPT)], ...rest]);
  show("title", "Receipt", html("small", { class: "id" }, receipt?.id));
  show("dates", receipt && `Ended ${clock(receipt.ended_at, zone)} · ${zone}`);
  return "Receipt";
}

/** @type {(text: string) => string} */
export function drawSearchHeading(text) {
  drawCrumbs(trail([], {}));
  show("title", "Search", html("small", { class: "id" }, name(text)));
  show("dates");
  return "Search";
}
