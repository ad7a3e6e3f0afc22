// The server renders every page. This sends forms, keeps figures fresh, and adds keys.

const SEARCH_PAUSE_MS = 150;
const TOAST_MS = 6000;
/** Refreshing takes at most about one part in this many of the broker's time. */
const REFRESH_SHARE = 20;

/**
 * @template {Element} T
 * @param {string} selector
 * @param {new () => T} kind
 * @param {ParentNode} within
 * @returns {T | undefined}
 */
function find(selector, kind, within = document) {
  const found = within.querySelector(selector);
  return found instanceof kind ? found : undefined;
}

/** @param {Event} event @param {string} selector */
function closest(event, selector) {
  const found = event.target instanceof Element && event.target.closest(selector);
  return found instanceof HTMLElement ? found : undefined;
}

/** @param {number} ms */
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** @param {number} count */
const messages = (count) => `${count.toLocaleString("en")} message${count === 1 ? "" : "s"}`;

// Telling

let toastTimer = 0;

/** @param {string} text */
function toast(text, tone = "") {
  const place = find("#toast", HTMLElement);
  if (!place) return;
  Object.assign(place, { textContent: text, className: tone });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => place.replaceChildren(), tone ? 3 * TOAST_MS : TOAST_MS);
}

/** @param {HTMLFormElement} form @param {string} text */
function tell(form, text, tone = "") {
  const output = find("output", HTMLElement, form);
  if (output) Object.assign(output, { textContent: text, className: `notice ${tone}` });
  else if (text) toast(text, tone);
}

/** Resolves to whether the user agrees to what the form says will be lost. @param {HTMLFormElement} form */
async function agrees(form) {
  const dialog = find("#confirm", HTMLDialogElement);
  if (!dialog) return false;
  const words = {
    h2: form.dataset.confirm,
    p: form.querySelector("span[hidden]")?.textContent,
    ".solid": mainButton(form).textContent,
  };
  for (const [selector, text] of Object.entries(words))
    dialog.querySelector(selector)?.replaceChildren(text ?? "");
  dialog.returnValue = "";
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  return dialog.returnValue === "yes";
}

// Forms

/** Set once a form has sent the browser on, which no refresh may undo. */
let isLeaving = false;

/** @param {HTMLFormElement} form */
const mainButton = (form) => [...form.querySelectorAll("button")].at(-1) ?? document.createElement("button");

/** @param {HTMLFormElement} form @param {HTMLElement | null} [submitter] */
function fieldsOf(form, submitter) {
  const fields = new URLSearchParams();
  for (const [name, value] of new FormData(form, submitter))
    if (typeof value === "string") fields.append(name, value);
  for (const input of form.querySelectorAll("input")) {
    if (input.closest("[data-only-changed]") && input.value === input.defaultValue) fields.delete(input.name);
  }
  return fields;
}

/** @param {HTMLFormElement} form @param {URLSearchParams} fields @returns {Promise<any>} */
async function post(form, fields) {
  const file = find("[type=file]", HTMLInputElement, form)?.files?.[0];
  const response = await fetch(file ? `${form.action}&${fields}` : form.action, {
    method: "POST",
    headers: { "x-csrf-token": find("meta[name=token]", HTMLMetaElement)?.content ?? "" },
    body: file ?? fields,
  }).catch(() => Promise.reject(new Error("The broker does not answer.")));
  const reply = await response.json().catch(() => ({}));
  if (!response.ok) throw new Error(reply.reason ?? `The broker answered with status ${response.status}.`);
  return reply;
}

/** Reloads, or goes to the form's `data-then`, whose parameters come from the fields. @param {HTMLFormElement} form */
function finish(form, text = form.dataset.done ?? "") {
  isLeaving = true;
  sessionStorage.setItem("toast", text);
  if (!form.dataset.then) return location.reload();
  const [next, fields] = [new URL(form.dataset.then, location.href), fieldsOf(form)];
  for (const name of [...next.searchParams.keys()]) next.searchParams.set(name, fields.get(name) ?? "");
  location.assign(next);
}

/** @param {HTMLFormElement} form @param {URLSearchParams} fields */
async function send(form, fields) {
  const reply = await post(form, fields);
  const notices = reply.notices ?? [];
  if (reply.routed === false)
    tell(form, "No queue took this message, so it was dropped. Explain its key to see why.", "warn");
  else if (reply.dry_run) tell(form, ["The file can be imported.", ...notices].join("\n"), "good");
  else if (notices.length) tell(form, [`${form.dataset.done}.`, ...notices].join("\n"), "warn");
  else finish(form);
}

// Tools that work in steps: a dry run counts, and the next press does it.

/** @type {Record<string, string>} */
const STAYS = {
  no_origin: "no known origin",
  no_queue: "their first queue is gone",
  no_route: "their exchange routes them nowhere",
};

/** The form's run, if any. Closing its dialog ends it after the step in progress. @type {WeakMap<HTMLFormElement, symbol>} */
const runs = new WeakMap();

/** @param {HTMLFormElement} form @param {number} [count] What the dry run found. */
function arm(form, count) {
  form.dataset.counted = count ? String(count) : "";
  mainButton(form).textContent = count ? `${form.dataset.steps} ${messages(count)}` : "Count them first";
  mainButton(form).className = count && form.closest("#cancel") ? "danger solid" : "primary";
}

/** @param {HTMLFormElement} form @param {URLSearchParams} fields */
async function runSteps(form, fields) {
  const [run, start, isDry] = [Symbol(), performance.now(), !form.dataset.counted];
  // Never more than the user has agreed to.
  const limit = Number(form.dataset.counted || fields.get("limit")) || Number.MAX_SAFE_INTEGER;
  const rate = (!isDry && Number(fields.get("rate"))) || Infinity;
  const progress = find("progress", HTMLProgressElement, form) ?? document.createElement("progress");
  /** @type {Map<string, number>[]} */
  const [targets, stayed] = [new Map(), new Map()];
  let [count, examined] = [0, 0];
  let step;
  runs.set(form, run);
  arm(form);
  fields.set(".dry_run", String(isDry));
  try {
    do {
      await sleep(start + (1000 * count) / rate - performance.now());
      if (runs.get(form) !== run) break;
      fields.set(".limit", String(Math.min(limit - count, Math.ceil(rate / 10))));
      step = await post(form, fields);
      fields.set(".cursor", step.cursor);
      [count, examined] = [count + step.count, examined + step.examined];
      for (const [sums, more] of [
        [targets, step.targets],
        [stayed, step.stayed],
      ]) {
        for (const [name, number] of Object.entries(more))
          if (number) sums.set(name, (sums.get(name) ?? 0) + number);
      }
      Object.assign(progress, { hidden: false, value: Math.max(examined / step.total || 0, count / limit) });
      tell(form, `${messages(count)} so far. Close this to stop.`);
    } while (step.cursor && count < limit);
  } catch (error) {
    if (isDry || !count) throw error;
    step = { stopped: error instanceof Error ? error.message : String(error) };
  } finally {
    progress.hidden = true;
  }
  const lines = [
    `${messages(count)} ${isDry ? "would be " : ""}${form.dataset.done}.`,
    ...[...targets].slice(0, 10).map(([queue, number]) => `${number.toLocaleString("en")} to “${queue}”.`),
    ...[...stayed].map(
      ([cause, number]) =>
        `${number.toLocaleString("en")} ${isDry ? "would stay" : "stayed"}: ${STAYS[cause]}.`,
    ),
    ...(step?.stopped ? [`It stopped early: ${step.stopped}`] : []),
  ];
  if (!isDry && !step?.stopped) return finish(form, lines.join(" "));
  tell(form, lines.join("\n"), step?.stopped ? "warn" : "");
  if (isDry && runs.get(form) === run) arm(form, count);
}

document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (!(form instanceof HTMLFormElement) || form.method !== "post") return;
  event.preventDefault();
  const [fields, button] = [fieldsOf(form, event.submitter), mainButton(form)];
  if (button.disabled || (form.dataset.confirm && !fields.has("dry_run") && !(await agrees(form)))) return;
  button.disabled = true;
  tell(form, "");
  try {
    await (form.dataset.steps ? runSteps : send)(form, fields);
  } catch (error) {
    tell(form, error instanceof Error ? error.message : String(error), "bad");
  }
  button.disabled = false;
  if (document.activeElement === document.body) button.focus();
});

/** Puts a form in step with its fields. @param {HTMLFormElement} form */
function review(form) {
  for (const label of form.querySelectorAll("label")) {
    const [name, value] = label.dataset.if?.split("=") ?? [];
    if (name) label.control?.toggleAttribute("disabled", (label.hidden = fieldsOf(form).get(name) !== value));
  }
  if (form.dataset.steps) {
    runs.delete(form);
    arm(form);
  }
  tell(form, "");
}

/** `data-fill` is a link whose parameters replace the form's values. @param {HTMLElement} opener */
function openDialog(opener) {
  const dialog = find(`dialog#${opener.dataset.open}`, HTMLDialogElement);
  const form = dialog?.querySelector("form");
  if (!dialog || !form) return;
  const fill = opener.dataset.fill && new URL(opener.dataset.fill, location.href).searchParams;
  if (fill || form.dataset.filled) form.reset();
  form.dataset.filled = opener.dataset.fill ?? "";
  if (fill) {
    for (const field of /** @type {NodeListOf<HTMLInputElement>} */ (
      form.querySelectorAll("[name]:not([type=hidden])")
    )) {
      field.value = fill.get(field.name) ?? "";
    }
    form.querySelector("details")?.setAttribute("open", "");
  }
  review(form);
  dialog.showModal();
}

document.addEventListener("click", (event) => {
  const opener = closest(event, "[data-open]");
  if (opener) openDialog(opener);
  closest(event, "[data-close]")?.closest("dialog")?.close();
  if (closest(event, "#theme")) {
    const root = document.documentElement.dataset;
    const isDark =
      root.theme === "system" ? matchMedia("(prefers-color-scheme: dark)").matches : root.theme === "dark";
    root.theme = isDark ? "light" : "dark";
    document.cookie = `leveret-theme=${root.theme}; Max-Age=31536000; SameSite=Lax`;
  }
});

for (const form of document.forms) form.closest("dialog")?.addEventListener("close", () => runs.delete(form));

let searchTimer = 0;

document.addEventListener("input", (event) => {
  const form = closest(event, "form");
  if (!(form instanceof HTMLFormElement)) return;
  if (!form.matches("[data-search]")) return review(form);
  const address = `?${new URLSearchParams([...fieldsOf(form)].filter(([, value]) => value))}`;
  if (event.target instanceof HTMLSelectElement) return location.assign(address);
  clearTimeout(searchTimer);
  searchTimer = setTimeout(() => {
    history.replaceState(null, "", address);
    refresh();
  }, SEARCH_PAUSE_MS);
});

// Live figures

const isBusy = () => isLeaving || Boolean(document.querySelector("dialog[open], button:disabled"));

/** @param {ParentNode} root */
function localiseTimes(root) {
  for (const time of root.querySelectorAll("time")) {
    time.title = time.dateTime;
    time.textContent = new Date(time.dateTime).toLocaleString(undefined, {
      dateStyle: "medium",
      timeStyle: "medium",
    });
  }
}

/** Replaces each live part that has changed, unless its text is selected, and keeps the focus where it was. */
async function refresh() {
  const address = location.href;
  const response = await fetch(address).catch(() => undefined);
  const text = response && response.status < 500 && (await response.text().catch(() => ""));
  find("#offline", HTMLElement)?.toggleAttribute("hidden", Boolean(text));
  if (!text || address !== location.href || isBusy()) return;
  const fresh = new DOMParser().parseFromString(text, "text/html");
  const token = (/** @type {Document} */ page) =>
    page.querySelector("meta[name=token]")?.getAttribute("content");
  if (!response.ok || token(fresh) !== token(document)) return location.reload();
  localiseTimes(fresh);
  const selection = getSelection();
  for (const part of document.querySelectorAll("[data-live]")) {
    const next = fresh.getElementById(part.id);
    const isInUse =
      (selection?.type === "Range" && selection.containsNode(part, true)) ||
      part.matches(":active, :has(.plot:hover)");
    if (!next || isInUse || next.isEqualNode(part)) continue;
    const [focused, scrolled] = [part.querySelector(":focus"), part.querySelector(".scroll")?.scrollLeft];
    const identity = (/** @type {Element} */ control) => control.outerHTML + control.closest("form")?.action;
    part.replaceWith(next);
    next.querySelector(".scroll")?.scrollTo(scrolled ?? 0, 0);
    const twin =
      focused &&
      [...next.querySelectorAll("a, button")].find((control) => identity(control) === identity(focused));
    if (twin instanceof HTMLElement) twin.focus({ preventScroll: true });
  }
}

/** @param {number} seconds */
async function keepFresh(seconds) {
  for (let tookMs = 0; ;) {
    await sleep(Math.max(1000 * seconds, Math.min(REFRESH_SHARE * tookMs, 30_000)));
    const start = performance.now();
    if (!document.hidden && !isBusy()) await refresh();
    tookMs = performance.now() - start;
  }
}

/** Shows a chart's values at the pointer, or its latest. @param {PointerEvent} event */
function readChart(event) {
  const chart = closest(event, ".plot")?.closest("figure");
  const area = chart?.querySelector("svg")?.getBoundingClientRect();
  if (!chart || !area) return;
  const places = chart.dataset.places?.split(" ").map(Number) ?? [];
  const x = event.type === "pointerout" ? Infinity : (1000 * (event.clientX - area.left)) / area.width;
  const index = places.findIndex((place) => place >= x);
  const place = places.at(index) ?? 1000;
  const secondsAgo = Math.round((1 - place / 1000) * 60 * Number(chart.dataset.minutes));
  chart.querySelector(".cursor")?.setAttribute("d", index < 0 ? "M0 0" : `M${place} 0v100`);
  chart.querySelector("[data-when]")?.replaceChildren(secondsAgo ? `${secondsAgo} s ago` : "now");
  for (const value of chart.querySelectorAll("[data-values]")) {
    value.textContent = value.getAttribute("data-values")?.split(" ").at(index) ?? "";
  }
}

document.addEventListener("pointermove", readChart);
document.addEventListener("pointerout", readChart);

// Keys: `/` searches, and `g` then a letter goes to a section.

let lastKey = "";

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || closest(event, "input, textarea, select, dialog"))
    return;
  const search = find("[type=search], .filters input:not([type=hidden])", HTMLInputElement);
  if (event.key === "/" && search) {
    event.preventDefault();
    search.focus();
    search.select();
  }
  if (lastKey === "g") find(`a[data-key="${CSS.escape(event.key)}"]`, HTMLElement)?.click();
  lastKey = event.key;
});

localiseTimes(document);
toast(sessionStorage.getItem("toast") ?? "");
sessionStorage.removeItem("toast");
for (const current of document.querySelectorAll("aside [aria-current], .picture .subject")) {
  const [strip, box] = [current.closest("nav, .picture"), current.getBoundingClientRect()];
  strip?.scrollBy(box.left + box.width / 2 - strip.getBoundingClientRect().left - strip.clientWidth / 2, 0);
}
// Back may bring a page out of the browser's cache, as it was when it was left.
addEventListener("pageshow", (event) => event.persisted && location.reload());
const refreshSeconds = Number(find("main", HTMLElement)?.dataset.refresh);
if (refreshSeconds) {
  keepFresh(refreshSeconds);
  document.addEventListener("visibilitychange", () => document.hidden || refresh());
}
