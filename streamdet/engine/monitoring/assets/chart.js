// Draws one stream: a panel per channel, and one for the statistic and its threshold.

import { formatClock, formatDate, formatNumber } from "./format.js";

export const MARGIN_LEFT = 58, MARGIN_RIGHT = 4;
const MARGIN_BOTTOM = 30, PANEL_GAP = 6, TRACE_HEIGHT = 48, MIN_TICK_SPACING = 90, DAY = 86400;
const TICK_STEPS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, DAY, 2 * DAY, 7 * DAY];

// A canvas cannot read light-dark(), so an element resolves it.
function resolveColour(canvas, name) {
  canvas.style.color = `var(--${name})`;
  return getComputedStyle(canvas).color;
}

function getRange([lows, highs]) {
  const values = [...lows, ...highs].filter((value) => value !== null);
  const low = Math.min(...values), high = Math.max(...values);
  return !values.length ? null : low < high ? [low, high] : [low - 1, high + 1];
}

// Round local times, each with its label. The first of each day also has the date.
function listTicks(start, end, maxCount) {
  const minStep = (end - start) / maxCount, power = 10 ** Math.floor(Math.log10(minStep));
  const step = minStep < 0.5 ? [1, 2, 5, 10].map((factor) => factor * power).find((x) => x >= minStep)
    : TICK_STEPS.find((x) => x >= minStep) ?? DAY * Math.ceil(minStep / DAY);
  const getOffset = (time) => 60 * new Date(1000 * time).getTimezoneOffset();
  const decimals = Math.max(-Math.floor(Math.log10(step) + 1e-9), 0), ticks = [];
  let lastDate;
  for (let k = Math.ceil((start - getOffset(start)) / step); ticks.length <= maxCount; k++) {
    const time = k * step + getOffset(k * step), middle = time + Math.min(step, 1) / 100, date = formatDate(middle);
    if (time > end) break;
    const clock = formatClock(middle).slice(0, step < 60 ? 8 : 5) + (middle % 1).toFixed(decimals).slice(1);
    ticks.push(step >= DAY ? [time, date, ""] : [time, clock, date === lastDate ? "" : date]);
    lastDate = date;
  }
  return ticks;
}

// `shownChannels` are indexes, and `faultyChannels` is a set of them.
export function drawChart(canvas, data, shownChannels, faultyChannels) {
  const { start, end, times, statistic, threshold } = data, breaks = new Set(data.breaks);
  const channelHeight = shownChannels.length > 1 ? 52 : 92, traceTop = shownChannels.length * (channelHeight + PANEL_GAP);
  const width = canvas.clientWidth, height = traceTop + TRACE_HEIGHT + MARGIN_BOTTOM, plotWidth = width - MARGIN_LEFT - MARGIN_RIGHT;
  canvas.style.height = `${height}px`;
  [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
  const context = canvas.getContext("2d");
  const [textColour, mutedColour, borderColour, signalColour, alarmColour, cardColour] =
    ["ink", "faint", "rule", "wave", "alarm", "card"].map((name) => resolveColour(canvas, name));
  context.scale(devicePixelRatio, devicePixelRatio);
  Object.assign(context, { font: "11px system-ui, sans-serif", lineJoin: "round", lineCap: "round" });
  const x = (time) => MARGIN_LEFT + plotWidth * Math.min(Math.max((time - start) / (end - start), 0), 1);

  function drawText(text, left, top, align, baseline, style = mutedColour) {
    Object.assign(context, { fillStyle: style, textAlign: align, textBaseline: baseline });
    context.fillText(text, left, top);
  }

  function drawTitle(text, top, style) {
    Object.assign(context, { fillStyle: cardColour, globalAlpha: 0.8 });
    context.fillRect(MARGIN_LEFT + 1, top + 1, context.measureText(text).width + 6, 14);
    context.globalAlpha = 1;
    drawText(text, MARGIN_LEFT + 4, top + 3, "left", "top", style);
  }

  function drawPanel([lows, highs], top, panelHeight, [low, high], style) {
    const y = (value) => top + panelHeight * Math.min(Math.max((high - value) / (high - low), 0), 1);
    context.strokeStyle = borderColour;
    context.strokeRect(MARGIN_LEFT, top, plotWidth, panelHeight);
    context.strokeStyle = style;
    context.beginPath();
    lows.forEach((minimum, column) => {
      if (minimum === null) return;
      const columnX = x(times[column]);
      if (!column || lows[column - 1] === null || breaks.has(column)) context.moveTo(columnX - 0.5, y(minimum));
      context.lineTo(columnX, y(minimum));
      context.lineTo(columnX, y(highs[column]));
    });
    context.stroke();
    return y;
  }

  context.globalAlpha = 0.14;
  for (const episode of data.episodes) {
    const left = x(episode.onset_time), right = x(episode.end_time ?? data.latest);
    context.fillStyle = episode.decision?.action === "accept" ? mutedColour : alarmColour;
    context.fillRect(left, 0, Math.max(right - left, 2), height - MARGIN_BOTTOM);
  }
  context.globalAlpha = 1;

  for (const [time, label, date] of listTicks(start, end, plotWidth / MIN_TICK_SPACING)) {
    context.fillStyle = borderColour;
    context.fillRect(x(time), 0, 1, height - MARGIN_BOTTOM + 3);
    [label, date].forEach((text, line) => {
      const left = Math.min(x(time), width - context.measureText(text).width / 2);
      drawText(text, left, height - MARGIN_BOTTOM + 5 + 13 * line, "center", "top");
    });
  }

  shownChannels.forEach((channel, index) => {
    const top = index * (channelHeight + PANEL_GAP), range = getRange(data.channels[channel]);
    drawPanel(data.channels[channel], top, channelHeight, range ?? [0, 1], signalColour);
    if (range) {
      drawText(formatNumber(range[1], range[1] - range[0]), MARGIN_LEFT - 5, top, "right", "top");
      drawText(formatNumber(range[0], range[1] - range[0]), MARGIN_LEFT - 5, top + channelHeight, "right", "bottom");
    } else {
      drawText("no values in this time", MARGIN_LEFT + plotWidth / 2, top + channelHeight / 2, "center", "middle");
    }
    if (data.channels.length === 1) return;
    const isFaulty = faultyChannels.has(channel);
    drawTitle(data.channel_names[channel] + (isFaulty ? " (at fault)" : ""), top, isFaulty ? alarmColour : textColour);
  });

  // In an episode the statistic is unbounded, so the panel is clipped at about twice the threshold.
  const traceMin = Math.min(getRange([statistic, []])?.[0] ?? 0, threshold - 1, 0);
  const y = drawPanel([statistic, statistic], traceTop, TRACE_HEIGHT, [traceMin, 2 * threshold - traceMin], textColour);
  context.strokeStyle = alarmColour;
  context.setLineDash([5, 4]);
  context.beginPath();
  context.moveTo(MARGIN_LEFT, y(threshold));
  context.lineTo(width - MARGIN_RIGHT, y(threshold));
  context.stroke();
  drawTitle("statistic and threshold", traceTop, mutedColour);
  drawText(formatNumber(threshold), MARGIN_LEFT - 5, y(threshold), "right", "middle", alarmColour);
  drawText(formatNumber(traceMin), MARGIN_LEFT - 5, traceTop + TRACE_HEIGHT, "right", "bottom");
}
