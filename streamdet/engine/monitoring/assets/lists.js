// The header, and the lists of streams, episodes, events and decisions.

import { requestFeedback, undoFeedback } from "./api.js";
import { $, createElement, setText, updateList } from "./dom.js";
import { describeChange, describeState, formatCount, formatDuration, formatInteger, formatTime, formatWords } from "./format.js";
import { createEpisodeChart, formatView, getStreamKey } from "./view.js";

const RATE_WINDOW_POLLS = 6;
const EVENT_CLASSES = { start: "alarm", update: "alarm", gap: "warn", silent: "warn", degraded: "warn" };
const compactFormat = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
let rateSamples = [];

function createRow(...cells) {
  const row = createElement("li");
  row.append(...cells.map((cell) => (cell instanceof Element ? cell : createElement(...cell))));
  return row;
}

// A plain click calls `open`. Any other, such as one for a new tab, follows the link.
function linkChart(link, chart, open) {
  link.href = formatView({ charts: [chart] });
  link.onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    open(chart);
  };
}

export function renderHeader({ clock, work, sizes, faults }) {
  const acknowledgedCount = sizes.alarmed - sizes.unacknowledged;
  const problems = [
    sizes.alarmed && formatCount(sizes.alarmed, "alarm") + (acknowledgedCount > 0 ? ` (${acknowledgedCount} acknowledged)` : ""),
    ...faults,
    sizes.silent && `${formatInteger(sizes.silent)} silent`,
  ].filter(Boolean);
  const isJudging = sizes.streams > sizes.warming_up + sizes.stopped;
  const idleText = isJudging ? "no alarms" : sizes.warming_up ? "warming up" : sizes.streams ? "stopped" : "waiting for streams";
  setText($("health"), problems.join("; ") || idleText, sizes.alarmed ? "alarm" : problems.length ? "warn" : isJudging ? "good" : "note");
  document.title = sizes.unacknowledged ? `(${sizes.unacknowledged}) streamdet` : "streamdet";

  rateSamples = [...rateSamples.filter((old) => old.clock < clock && old.work.samples <= work.samples), { clock, work }];
  const [old] = (rateSamples = rateSamples.slice(-RATE_WINDOW_POLLS));
  const figures = [
    ["streams", formatInteger(sizes.streams)],
    ["in an episode", formatInteger(sizes.alarmed), sizes.alarmed ? "alarm" : ""],
    ["degraded", formatInteger(sizes.degraded), sizes.degraded ? "warn" : ""],
    ["silent", formatInteger(sizes.silent), sizes.silent ? "warn" : ""],
    ["warming up", formatInteger(sizes.warming_up)],
    ["samples/s", clock > old.clock ? compactFormat.format((work.samples - old.work.samples) / (clock - old.clock)) : "–"],
  ];
  $("figures").replaceChildren(...figures.map(([name, value, className]) => {
    const pair = createElement("div");
    pair.append(createElement("dt", "", name), createElement("dd", className, value));
    return pair;
  }));
}

export function renderStreams({ streams, more }, { filter, charts }, isNewSearch, openChart) {
  const hasSeveralDetectors = new Set(streams.map(({ detector }) => detector)).size > 1;
  const create = () => {
    const link = createElement("a");
    link.append(createElement("span", "name"), createElement("span"));
    return createRow(link);
  };
  updateList($("streams"), streams, getStreamKey, create, ({ firstChild: link }, state) => {
    const { stream, detector } = state, [text, className] = describeState(state);
    setText(link.firstChild, stream);
    setText(link.lastChild, hasSeveralDetectors ? `${detector}: ${text}` : text, className);
    link.ariaCurrent = String(charts.some((chart) => chart.stream === stream && (chart.detector ?? detector) === detector));
    linkChart(link, { stream, detector }, openChart);
  }, isNewSearch);
  const emptyText = filter ? "No stream has that in its name." : "No stream has sent anything yet.";
  setText($("more"), more ? `These are the first ${streams.length}. Search for others.` : streams.length ? "" : emptyText);
}

function describeOutcome({ start_time: start, end_time: end, reason, severity, acknowledged, decision }) {
  return [
    end === null ? "open" : `lasted ${formatDuration(end - start)}`,
    reason && reason !== "recovered" && !(decision && reason === "accepted") && formatWords(reason),
    severity && `severity ${severity}`,
    decision ? (decision.label ? `named ${decision.label}` : "accepted as normal") : acknowledged && "acknowledged",
  ].filter(Boolean).join(", ");
}

export function renderEpisodes(episodes, limit, openChart, refresh) {
  const create = () => {
    const buttons = createElement("span", "buttons"), details = createElement("span", "details");
    buttons.append(...["Acknowledge", "Accept", "Name", "Undo"].map((text) => createElement("button", text.toLowerCase(), text)));
    details.append(createElement("a", "name"), createElement("span"), createElement("span", "outcome note"));
    return createRow(["time", "note"], details, buttons);
  };
  const sorted = episodes.toSorted((a, b) => (b.end_time === null) - (a.end_time === null) || b.start_time - a.start_time);
  updateList($("episodes"), sorted, ({ id }) => id, create, (row, episode) => {
    const [time, { children: [link, change, outcome] }, { children: [acknowledge, accept, name, undo] }] = row.children;
    const { id, stream, decision, acknowledged } = episode;
    setText(time, formatTime(episode.start_time));
    setText(link, stream);
    linkChart(link, createEpisodeChart(episode), openChart);
    setText(change, describeChange(episode), episode.end_time === null ? "change alarm" : "change");
    change.title = episode.summary ?? "";
    setText(outcome, describeOutcome(episode));
    acknowledge.hidden = acknowledged || Boolean(decision);
    undo.hidden = !acknowledge.hidden;
    accept.hidden = name.hidden = Boolean(decision);
    undo.onclick = () => undoFeedback(decision?.id ?? id).then(refresh);
    for (const button of [acknowledge, accept, name]) {
      button.onclick = () => requestFeedback({ action: button.className, episode: id }, stream).then(refresh);
    }
  });
  $("no-episodes").hidden = episodes.length > 0;
  $("older").hidden = episodes.length < limit;
}

function describeEvent({ event, stream, summary, label, index, onset }) {
  if (summary) return summary;
  const texts = { gap: `${formatCount(index - onset, "sample")} missing.`, silent: "it has stopped sending.", resumed: "it is sending again." };
  return `${stream}: ${texts[event] ?? label}`;
}

export function renderEvents(events) {
  const create = (x) => createRow(["time", "note", formatTime(x.time)], ["span", `kind ${EVENT_CLASSES[x.event] ?? ""}`, x.event], ["span", "details", describeEvent(x)]);
  updateList($("events"), events.toSorted((a, b) => b.time - a.time), ({ id }) => id, create, () => {});
}

function describeDecision({ action, stream, detector, scope, label, until, time }) {
  const subject = scope === "detector" ? `${stream}, for every stream of ${detector}` : stream;
  const texts = {
    accept: `accepted an episode of ${subject}`,
    name: `named ${label}: an episode of ${subject}`,
    mute: `muted ${subject} until ${formatTime(until)}`,
    retire: `retired ${subject}`,
  };
  return `${formatTime(time)} ${texts[action]}`;
}

export function renderDecisions(decisions, refresh) {
  const create = (decision) => {
    const row = createRow(["span", "details", describeDecision(decision)], ["button", "undo", "Undo"]);
    row.lastChild.onclick = () => undoFeedback(decision.id).then(refresh);
    return row;
  };
  updateList($("decisions"), decisions.toReversed(), ({ id }) => id, create, () => {}, true);
  $("decided").hidden = !decisions.length;
}

export function renderTroubles(troubles) {
  const entries = Object.entries(troubles), create = ([kind]) => createRow(["span", "details warn", kind], ["span"]);
  updateList($("troubles"), entries, ([kind]) => kind, create, (row, [, count]) => setText(row.lastChild, formatInteger(count)));
  $("losses").hidden = !entries.length;
}
