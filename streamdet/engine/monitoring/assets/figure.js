// One chart with its controls. `chart` is its entry in the view, which the controls change.

import { fetchJson, fetchResponse, openDialog, requestFeedback } from "./api.js";
import { MARGIN_LEFT, MARGIN_RIGHT, drawChart } from "./chart.js";
import { $, setText } from "./dom.js";
import { describeState, formatCount, formatDuration, formatTime } from "./format.js";
import { formatView } from "./view.js";

const DEFAULT_CHANNEL_COUNT = 4, MAX_CHANNEL_PANELS = 64, MIN_SPAN = 1e-3, MAX_SPAN = 3e8, MIN_DRAG_PIXELS = 4;

export class Figure {
  constructor(chart, onChange, onClose) {
    Object.assign(this, { chart, onChange, version: 0 });
    this.element = $("chart-template").content.firstElementChild.cloneNode(true);
    this.canvas = this.find("canvas");
    const { stream } = chart, actions = {
      close: onClose,
      earlier: () => this.moveRange(-0.5, 1),
      later: () => this.moveRange(0.5, 1),
      "zoom-in": () => this.moveRange(0, 0.25),
      "zoom-out": () => this.moveRange(0, 4),
      live: () => this.change({ start: undefined, end: undefined, span: undefined }),
      export: () => this.exportRange(),
      mute: () => requestFeedback({ action: "mute", stream }, stream).then(onChange),
      retire: () => requestFeedback({ action: "retire", stream }, stream).then(onChange),
    };
    for (const [name, action] of Object.entries(actions)) this.find(`.${name}`).onclick = action;
    this.find(".name").textContent = stream;
    this.find(".channels").onchange = ({ target }) => this.change({ channels: target.value || undefined });
    this.canvas.onpointerdown = (event) => this.beginDrag(event);
    this.canvas.addEventListener("wheel", (event) => {
      if (!event.ctrlKey) return; // a touchpad's pinch also sets it
      event.preventDefault();
      this.moveRange(0, event.deltaY > 0 ? 1.25 : 0.8, this.getFraction(event));
    }, { passive: false });
  }

  find(selector) {
    return this.element.querySelector(selector);
  }

  change(changes) {
    Object.assign(this.chart, changes);
    this.version++;
    this.onChange();
  }

  getFraction({ clientX }) {
    const { left, width } = this.canvas.getBoundingClientRect();
    return (clientX - left - MARGIN_LEFT) / (width - MARGIN_LEFT - MARGIN_RIGHT);
  }

  getRange() {
    const { start, end, span } = this.chart;
    return end === undefined ? [span ? this.data.end - span : this.data.start, this.data.end] : [start ?? this.data.start, end];
  }

  // Shift by a fraction of the span, and scale about `anchor`. A live chart stays live as it zooms.
  moveRange(shift, scale, anchor) {
    if (!this.data?.times) return;
    const [start, end] = this.getRange(), span = Math.min(Math.max(scale * (end - start), MIN_SPAN), MAX_SPAN);
    if (this.chart.end === undefined && shift >= 0 && anchor === undefined) return this.change({ span });
    const first = start + shift * (end - start) + (anchor ?? 0.5) * (end - start - span);
    this.change({ start: first, end: first + span, span: undefined });
  }

  beginDrag(down) {
    let last = down;
    this.canvas.setPointerCapture(down.pointerId);
    this.canvas.onpointermove = (event) => {
      if (Math.abs(event.clientX - last.clientX) < MIN_DRAG_PIXELS) return;
      this.moveRange(this.getFraction(last) - this.getFraction(event), 1);
      last = event;
    };
    this.canvas.onlostpointercapture = () => (this.canvas.onpointermove = null);
  }

  async exportRange() {
    if (!this.data?.times) return;
    const { stream, detector } = this.chart, { start, end } = this.data;
    const download = async (response) => {
      const href = URL.createObjectURL(await response.blob());
      Object.assign(document.createElement("a"), { href, download: `${stream.replace(/[^\w-]+/g, "_")}.csv` }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60000);
    };
    const query = { stream, detector, start, end };
    const response = await fetchResponse("export", query).catch((error) => error);
    if (response instanceof Error) {
      const text = response.status === 400
        ? "Only coarse values are left of this time. They show what happened, but learn cannot use them. Export them?"
        : response.message;
      return openDialog("Export", text, [], async () => download(await fetchResponse("export", { ...query, coarse: true })));
    }
    const coarseCount = Number(response.headers.get("Streamdet-Coarse-Samples"));
    if (!coarseCount) return download(response);
    const text = `Only coarse values are left of ${formatCount(coarseCount, "sample")} in this time, so the file will lack them.`;
    return openDialog("Export", text, [], () => download(response));
  }

  async refresh() {
    const { stream, detector, start, end, span } = this.chart, { version } = this;
    const columns = Math.min(Math.max(Math.round(this.element.clientWidth - MARGIN_LEFT), 100), 1000);
    try {
      const data = await fetchJson("chart", { stream, detector, start, end, span, columns });
      if (version === this.version || this.canvas.onpointermove) this.render((this.data = data));
    } catch (error) {
      if (error.status) setText(this.find(".state"), error.message, "state note");
      this.canvas.hidden = !this.data?.times;
    }
  }

  // By default, the channels at fault and then the first others.
  selectChannels({ channels, episodes }) {
    const all = channels.map((_, index) => index), choice = this.chart.channels ?? "";
    const linked = choice.startsWith("fault:") ? [{ channel: Number(choice.slice(6)) }] : [];
    const faulty = new Set([...linked, ...episodes].map((x) => x.channel).filter((x) => x in all));
    const defaults = [...new Set([...faulty, ...all])].slice(0, DEFAULT_CHANNEL_COUNT);
    return [choice === "all" ? all.slice(0, MAX_CHANNEL_PANELS) : choice in all && choice ? [Number(choice)] : defaults, faulty];
  }

  render(data) {
    const { state, channel_names: names = [] } = data, select = this.find(".channels");
    const [text, className] = state ? describeState(state) : ["not being watched", "note"];
    setText(this.find(".state"), text, `state ${className}`);
    this.find(".name").href = formatView({ charts: [this.chart] });
    this.find(".mute").disabled = this.find(".retire").disabled = !state;
    this.find(".live").ariaPressed = String(this.chart.end === undefined);
    select.hidden = names.length < 2;
    if (select.length !== names.length + 2) {
      const options = names.map((name, index) => new Option(name, index));
      select.replaceChildren(new Option("main channels", ""), new Option(`all ${names.length} channels`, "all"), ...options);
    }
    if (document.activeElement !== select) select.value = this.chart.channels?.replace(/^fault:.*/, "") ?? "";
    this.canvas.hidden = !data.times;
    if (!data.times) return setText(this.find(".remark"), "no samples to show yet");
    const remarks = [
      formatDuration(data.end - data.start),
      !data.is_exact && "coarse values",
      state?.silent && data.latest && `last sample ${formatTime(data.latest)}`,
    ];
    setText(this.find(".remark"), remarks.filter(Boolean).join(", "));
    const [shown, faulty] = this.selectChannels(data);
    this.canvas.ariaLabel = `${shown.map((index) => names[index]).join(", ")} from ${formatTime(data.start)} to ${formatTime(data.end)}`;
    drawChart(this.canvas, data, shown, faulty);
  }
}
