// Requests to the engine, and the dialog that confirms feedback.

import { $ } from "./dom.js";

const TIMEOUT_MS = 10000;
const PROMPTS = {
  accept: ["Accept as normal", ["scope"], "The same change will raise no alarm from now on. You can undo this."],
  name: ["Name this episode", ["label", "scope"], "The same change will get this label from now on. You can undo this."],
  mute: ["Mute", ["seconds"], "Its events stay on this page, and go to no sink."],
  retire: ["Retire", [], "What it has learned is deleted, and its messages are ignored until you undo this. Its history stays."],
};

async function sendRequest(path, options) {
  const response = await fetch(`api/${path}`, options);
  if (!response.ok) throw Object.assign(new Error(await response.text()), { status: response.status });
  return response;
}

export function fetchResponse(path, query = {}, options = {}) {
  const entries = Object.entries(query).filter(([, value]) => value !== undefined && value !== null);
  return sendRequest(`${path}?${new URLSearchParams(entries)}`, options);
}

export async function fetchJson(path, query) {
  return (await fetchResponse(path, query, { signal: AbortSignal.timeout(TIMEOUT_MS) })).json();
}

function sendFeedback(method, path, body) {
  const headers = { "Content-Type": "application/json" }, token = sessionStorage.getItem("token");
  if (token) headers.Authorization = `Bearer ${token}`;
  return sendRequest(path, { method, headers, body: body && JSON.stringify(body) });
}

function showField(name, isShown) {
  const label = $("dialog").querySelector(`[data-field=${name}]`);
  label.hidden = label.control.disabled = !isShown;
}

function showError(error) {
  $("dialog-error").textContent = error.status ? error.message : "The engine does not answer.";
  if (error.status !== 401) return;
  sessionStorage.removeItem("token");
  showField("token", true);
}

// Resolves when the dialog closes. `submit` gets the values of `fields`.
export function openDialog(title, text, fields, submit) {
  const dialog = $("dialog"), form = dialog.querySelector("form");
  form.reset();
  for (const name of ["label", "scope", "seconds", "token"]) showField(name, fields.includes(name));
  [$("dialog-title").textContent, $("dialog-text").textContent, $("dialog-error").textContent] = [title, text, ""];
  $("cancel").onclick = () => dialog.close();
  form.onsubmit = async (event) => {
    event.preventDefault();
    const { token, ...values } = Object.fromEntries(new FormData(form));
    if (token) sessionStorage.setItem("token", token.trim());
    Object.assign($("confirm"), { disabled: true, textContent: "Working…" });
    await submit(values).then(() => dialog.close(), showError);
    Object.assign($("confirm"), { disabled: false, textContent: "Confirm" });
  };
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = resolve));
}

// The dialog opens only if the request fails, as it does for want of a token.
async function sendDirectly(title, submit) {
  try {
    await submit();
  } catch (error) {
    const closed = openDialog(title, "", [], submit);
    showError(error);
    await closed;
  }
}

export function requestFeedback(request, stream) {
  const submit = ({ seconds, ...values } = {}) =>
    sendFeedback("POST", "feedback", { ...request, ...values, seconds: seconds && Number(seconds) });
  if (request.action === "acknowledge") return sendDirectly("Acknowledge", submit);
  const [title, fields, text] = PROMPTS[request.action];
  return openDialog(`${title}: ${stream}`, text, fields, submit);
}

export function undoFeedback(id) {
  return sendDirectly("Undo", () => sendFeedback("DELETE", `feedback/${encodeURIComponent(id)}`));
}
