// What the page shows is kept in the URL's fragment, so that a reload or a link restores it.
// Each `stream` begins a chart, and the keys that follow it belong to that chart.

const CHART_KEYS = { detector: String, start: Number, end: Number, span: Number, channels: String };

export function parseView(fragment) {
  const view = { filter: "", charts: [], episode: null };
  for (const [key, value] of new URLSearchParams(fragment.replace(/^#/, ""))) {
    if (key === "stream") view.charts.push({ stream: value });
    else if (key === "filter" || key === "episode") view[key] = value;
    else if (Object.hasOwn(CHART_KEYS, key) && view.charts.length) view.charts.at(-1)[key] = CHART_KEYS[key](value);
  }
  return view;
}

export function formatView({ filter, charts }) {
  const parameters = new URLSearchParams(filter ? { filter } : {});
  for (const chart of charts) {
    for (const key of ["stream", ...Object.keys(CHART_KEYS)]) {
      if (chart[key] !== undefined) parameters.append(key, chart[key]);
    }
  }
  return `#${parameters}`;
}

export const getStreamKey = ({ detector, stream }) => JSON.stringify([detector, stream]);

// An open episode's chart is live. An ended one's has as much before and after it as in it.
export function createEpisodeChart({ stream, detector, channel, onset_time: onset, end_time: end }) {
  const chart = { stream, detector }, margin = Math.max(end - onset, 1e-3);
  if (channel) chart.channels = `fault:${channel}`;
  return end === null ? chart : { ...chart, start: onset - margin, end: end + margin };
}
