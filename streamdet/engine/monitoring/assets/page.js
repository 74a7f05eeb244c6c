// Polls the engine, and keeps the page and its URL in line with the view.

import { fetchJson } from "./api.js";
import { $, setText } from "./dom.js";
import { Figure } from "./figure.js";
import { formatTime } from "./format.js";
import * as lists from "./lists.js";
import { createEpisodeChart, formatView, parseView } from "./view.js";

const POLL_INTERVAL_MS = 1000, SAVE_DELAY_MS = 100, MAX_CHARTS = 4, INITIAL_CHARTS = 2, EPISODE_PAGE = 50, MAX_EPISODES = 10000;
const BUSY_LOAD = 0.5, BUSY_POLL_INTERVAL_MS = 4000; // an engine that uses so much of a core is asked less often
const narrowScreen = matchMedia("(max-width: 900px)");

let view, figures = [], hasSelection, renderedFilter, episodeLimit = EPISODE_PAGE;
let pollTimer, saveTimer, isRefreshing = false, isStale = false, lastStatus, isBusy = false;

// Browsers limit how often the URL may change, and a drag would exceed that.
function saveView() {
  clearTimeout(saveTimer);
  saveTimer = setTimeout(() => history.replaceState(null, "", formatView(view)), SAVE_DELAY_MS);
  refresh();
}

function setCharts(charts) {
  view.charts = charts.slice(0, MAX_CHARTS);
  figures = view.charts.map((chart) => figures.find((figure) => figure.chart === chart) ?? new Figure(chart, saveView, () => {
    setCharts(view.charts.filter((other) => other !== chart));
    saveView();
  }));
  $("charts").replaceChildren(...figures.map(({ element }) => element));
  $("hint").hidden = figures.length > 0;
}

// It replaces any chart of the same stream and goes first, where it is scrolled into view.
function openChart(chart) {
  hasSelection = true;
  const isOther = ({ stream, detector }) => stream !== chart.stream || (detector ?? chart.detector) !== chart.detector;
  setCharts([{ ...chart }, ...(narrowScreen.matches ? [] : view.charts.filter(isOther))]);
  saveView();
  const { top } = $("watched").getBoundingClientRect();
  if (top < 0 || top > innerHeight / 2 || narrowScreen.matches) $("watched").scrollIntoView();
}

async function loadView() {
  view = parseView(location.hash);
  hasSelection = Boolean(view.charts.length || view.filter || view.episode);
  $("filter").value = view.filter;
  setCharts(view.charts);
  if (view.episode) {
    await fetchJson(`episodes/${encodeURIComponent(view.episode)}`)
      .then((episode) => openChart(createEpisodeChart(episode)), (error) => setText($("hint"), error.message));
  }
  refresh();
}

async function fetchAndRender() {
  const { filter } = view, stream = $("only-charted").checked ? view.charts[0]?.stream : undefined;
  const [status, episodes, events, decisions] = await Promise.all([
    fetchJson("status", { filter }),
    fetchJson("episodes", { stream, limit: episodeLimit }),
    fetchJson("events", { stream }),
    fetchJson("feedback"),
  ]);
  isBusy = lastStatus && status.cpu_seconds - lastStatus.cpu_seconds > BUSY_LOAD * (status.clock - lastStatus.clock);
  lastStatus = status;
  if (!hasSelection && status.streams.length) {
    hasSelection = true;
    setCharts(status.streams.slice(0, narrowScreen.matches ? 1 : INITIAL_CHARTS).map(({ stream, detector }) => ({ stream, detector })));
  }
  lists.renderHeader(status);
  lists.renderStreams(status, view, filter !== renderedFilter, openChart);
  renderedFilter = filter;
  // An alarm that has lasted stays within reach, however many episodes have come since.
  const listed = new Set(episodes.map(({ id }) => id));
  const older = status.streams.map((state) => state.episode).filter((x) => x && !listed.has(x.id) && (stream ?? x.stream) === x.stream);
  lists.renderEpisodes([...episodes, ...older], episodeLimit, openChart, refresh);
  lists.renderEvents(events);
  lists.renderDecisions(decisions, refresh);
  lists.renderTroubles(status.troubles);
  await Promise.all(figures.map((figure) => figure.refresh()));
}

async function refresh() {
  isStale = true;
  if (isRefreshing) return;
  clearTimeout(pollTimer);
  for (isRefreshing = true; isStale; ) {
    isStale = false;
    try {
      await fetchAndRender();
      document.body.classList.remove("stale");
    } catch (error) {
      const since = lastStatus ? `; this is from ${formatTime(lastStatus.time)}` : "";
      setText($("health"), (error.status ? error.message : "the engine does not answer") + since, "alarm");
      document.body.classList.add("stale");
    }
  }
  isRefreshing = false;
  pollTimer = setTimeout(refresh, document.hidden ? 10 * POLL_INTERVAL_MS : isBusy ? BUSY_POLL_INTERVAL_MS : POLL_INTERVAL_MS);
}

$("filter").oninput = () => {
  view.filter = $("filter").value;
  saveView();
};
$("older").onclick = () => {
  episodeLimit = Math.min(2 * episodeLimit, MAX_EPISODES);
  refresh();
};
$("only-charted").onchange = document.onvisibilitychange = refresh;
window.onhashchange = loadView;
loadView();
