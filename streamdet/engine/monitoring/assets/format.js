// Numbers, times and states as text. Times are in the browser's zone.

const UNITS = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"], [0.001, "ms"]];
const FEATURE_NAMES = { shape: "unusual waveform", dynamics: "unusual dynamics", stuck: "stuck value" };
const pad = (number) => String(number).padStart(2, "0");

export const formatInteger = (number) => number.toLocaleString("en");
export const formatWords = (text) => text.replaceAll("_", " ");
export const formatCount = (count, noun) => `${formatInteger(count)} ${noun}${count === 1 ? "" : "s"}`;

// It has enough digits to tell apart values that are `resolution` apart.
export function formatNumber(value, resolution = Math.abs(value)) {
  const magnitude = Math.abs(value), extraDigits = Math.floor(Math.log10(magnitude / resolution)) || 0;
  const digits = Math.min(3 + Math.max(extraDigits, 0), 8);
  if (magnitude && (magnitude < 1e-3 || magnitude >= 1e7)) return value.toExponential(Math.min(digits - 2, 3));
  return value.toLocaleString("en", { maximumSignificantDigits: digits });
}

export function formatDate(time) {
  const date = new Date(1000 * time);
  return `${date.getFullYear()}-${pad(date.getMonth() + 1)}-${pad(date.getDate())}`;
}

export function formatClock(time) {
  const date = new Date(1000 * time);
  return `${pad(date.getHours())}:${pad(date.getMinutes())}:${pad(date.getSeconds())}`;
}

export const formatTime = (time) => `${formatDate(time)} ${formatClock(time)}`;

export function formatDuration(seconds) {
  const [size, unit] = UNITS.find(([size]) => seconds >= (size > 1 ? 2 : 1) * size) ?? UNITS.at(-1);
  return `${Math.round(seconds / size)} ${unit}`;
}

export function describeChange({ label, feature, direction, channel, channel_name: channelName }) {
  const change = [feature && (FEATURE_NAMES[feature] ?? formatWords(feature)), direction].filter(Boolean).join(" ");
  const name = change && ["atypical", "unknown"].includes(label) ? change : change ? `${label} (${change})` : label;
  const location = channelName ?? (channel ? `channel ${channel}` : null);
  return location ? `${name} in ${location}` : name;
}

// Returns the text and its class. Only a stream that is being judged is "normal".
export function describeState(state) {
  const { episode } = state;
  const conditions = [
    state.alarmed && (episode ? `${describeChange(episode)}, since ${formatTime(episode.start_time)}` : "in an episode"),
    episode?.acknowledged && "acknowledged",
    state.degraded && `degraded (${formatWords(state.reason ?? "unknown")})`,
    state.silent && `silent for ${formatDuration(state.idle)}`,
    state.warming_up && "warming up",
    state.stopped && "stopped",
  ].filter(Boolean);
  const className = state.alarmed ? "alarm" : state.degraded || state.silent ? "warn" : conditions.length ? "note" : "good";
  return [(conditions.join(", ") || "normal") + (state.muted ? ", muted" : ""), className];
}
