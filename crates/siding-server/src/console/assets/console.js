// The server renders every page. This script refreshes live regions, runs incremental searches, and sends the API
// calls that buttons and forms describe. It inserts only text and server-rendered nodes, never HTML strings.

const TOAST_DURATION_MS = 6000;
const LIVE_STORAGE_KEY = "siding-live";
// Stores the success message of an API call across the page load that follows it.
const TOAST_STORAGE_KEY = "siding-toast";

const findElement = (selector, root = document) => root.querySelector(selector);
const findElements = (selector, root = document) => [...root.querySelectorAll(selector)];
const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

// The listener is on the document, so it also applies to elements that a refresh or a search inserts.
function addDelegatedListener(eventType, selector, handler) {
  document.addEventListener(eventType, (event) => {
    const target = event.target.closest(selector);
    if (target) handler(target, event);
  });
}

let toastTimer;
function showToast(text) {
  findElement("#toast").textContent = text;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => findElement("#toast").replaceChildren(), TOAST_DURATION_MS);
}

async function fetchPage(url, signal) {
  const response = await fetch(url, { signal });
  if (response.status === 401) throw new Error("You are signed out.");
  if (!response.ok) throw new Error(`The server responded with ${response.status} ${response.statusText}.`);
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

// Live regions

const MIN_REFRESH_INTERVAL_MS = 2000;
const MAX_REFRESH_INTERVAL_MS = 30000;
// The interval is this multiple of the last response time, so an open page uses under 2% of the server's time.
const REFRESH_INTERVAL_FACTOR = 60;

const listRegionIds = (root) => findElements("[data-live]", root).map((region) => region.id);
const listFocusableElements = (root) => findElements("a, button, [tabindex]", root);

function updateLiveRegions(newPage) {
  // Different regions mean a different layout, such as after the first queue is created.
  if (listRegionIds(newPage).join() !== listRegionIds(document).join()) return location.reload();
  for (const region of findElements("[data-live]")) {
    const newRegion = newPage.getElementById(region.id);
    const hasTextSelection = !getSelection().isCollapsed && getSelection().containsNode(region, true);
    if (hasTextSelection || findElement("dialog[open]", region) || region.isEqualNode(newRegion)) continue;
    const focusedIndex = listFocusableElements(region).indexOf(document.activeElement);
    const focusedUrl = document.activeElement.href;
    // Replacing only the children preserves the region's scroll position.
    region.replaceChildren(...newRegion.childNodes);
    if (focusedIndex < 0) continue;
    // Rows can be reordered, so a focused link is matched by URL before falling back to its index.
    const candidates = listFocusableElements(region);
    const matchingLink = candidates.find((element) => focusedUrl && element.href === focusedUrl);
    (matchingLink ?? candidates[focusedIndex])?.focus({ preventScroll: true });
  }
}

async function runRefreshLoop(liveSwitch) {
  const isRefreshEnabled = () => liveSwitch.checked && !document.hidden && !findElement("dialog[open]");
  let responseTimeMs = 0;
  while (true) {
    const scaledIntervalMs = responseTimeMs * REFRESH_INTERVAL_FACTOR;
    const intervalMs = Math.min(MAX_REFRESH_INTERVAL_MS, Math.max(MIN_REFRESH_INTERVAL_MS, scaledIntervalMs));
    await new Promise((resolve) => setTimeout(resolve, intervalMs));
    if (!isRefreshEnabled()) continue;
    try {
      const startTime = performance.now();
      const newPage = await fetchPage(location.href);
      responseTimeMs = performance.now() - startTime;
      if (isRefreshEnabled()) updateLiveRegions(newPage);
      findElement("#stale").replaceChildren();
    } catch (error) {
      findElement("#stale").textContent = `This page may be out of date. ${error.message}`;
    }
  }
}

// Search

addDelegatedListener("submit", "form.search", (form, event) => {
  event.preventDefault();
  const url = new URL(location);
  const { name, value } = findElement("input", form);
  for (const parameter of [name, "page", "after"]) url.searchParams.delete(parameter);
  if (value) url.searchParams.set(name, value);
  location.assign(url);
});

// Appends search results until `data-batch` more rows are found, the queue is exhausted or the user stops the search.
// Each request scans a bounded number of messages, so stopping needs no cancellation on the server.
async function continueSearch(results) {
  const nextLink = findElement("#more");
  const stopButton = findElement("#stop");
  const tableBody = findElement("tbody", results);
  const abortController = new AbortController();
  const targetRowCount = tableBody.children.length + Number(results.dataset.batch);
  const showProgress = (status) => {
    const foundCount = tableBody.children.length.toLocaleString("en");
    const scannedCount = formatCount(Number(results.dataset.scanned), "message");
    findElement("#progress").textContent = `${status} ${foundCount} found in ${scannedCount}.`;
  };
  if (!nextLink) return showProgress("Finished.");
  stopButton.onclick = () => abortController.abort();
  nextLink.hidden = true;
  stopButton.hidden = false;
  try {
    while (nextLink.isConnected && tableBody.children.length < targetRowCount) {
      showProgress("Searching…");
      const page = await fetchPage(nextLink.href, abortController.signal);
      tableBody.append(...findElements("#results tbody tr", page));
      const pageScannedCount = Number(findElement("#results", page)?.dataset.scanned ?? 0);
      results.dataset.scanned = Number(results.dataset.scanned) + pageScannedCount;
      const pageNextLink = findElement("#more", page);
      if (pageNextLink) nextLink.href = pageNextLink.getAttribute("href");
      else nextLink.remove();
    }
    showProgress(nextLink.isConnected ? "Paused." : "Finished.");
  } catch (error) {
    showProgress(abortController.signal.aborted ? "Stopped." : error.message);
  }
  nextLink.hidden = false;
  stopButton.hidden = true;
}

addDelegatedListener("click", "[data-scanned] #more", (_, event) => {
  event.preventDefault();
  continueSearch(findElement("#results"));
});

// Forms

const createOptionalReader = (parse) => (field) => (field.value === "" ? undefined : parse(field.value));
// The keys are the values of `data-as` in fields.rs.
const FIELD_READERS = {
  text: createOptionalReader(String),
  number: createOptionalReader(Number),
  megabytes: createOptionalReader((value) => Math.round(value * 2 ** 20)),
  json: createOptionalReader(JSON.parse),
  verbatim: (field) => field.value,
  flag: (field) => field.checked,
};

// Sets the member of `object` at a path. If `value` is `undefined`, deletes it and each parent that becomes empty.
function setValueAtPath(object, [key, ...subpath], value) {
  if (subpath.length > 0) {
    const child = object[key] ?? (subpath[0] === "0" ? [] : {});
    setValueAtPath(child, subpath, value);
    value = Object.keys(child).length > 0 ? child : undefined;
  }
  if (value === undefined) delete object[key];
  else object[key] = value;
}

// Returns a copy of `baseBody` with the fields of `form` merged into it.
function readForm(form, baseBody) {
  const body = structuredClone(baseBody ?? {});
  const fields = findElements("[data-as]:not([data-as=omitted])", form);
  // All paths are cleared first, because a disabled field and an enabled field can have the same name.
  for (const field of fields) setValueAtPath(body, field.name.split("."), undefined);
  for (const field of fields.filter((field) => !field.matches(":disabled"))) {
    setValueAtPath(body, field.name.split("."), FIELD_READERS[field.dataset.as](field));
  }
  return body;
}

const initialValuesByForm = new WeakMap();

// Returns only the edited members, so that a PATCH does not overwrite concurrent changes to the others.
function computePatch(initialValues, currentValues) {
  const names = Object.keys({ ...initialValues, ...currentValues });
  const isEdited = (name) => JSON.stringify(initialValues[name]) !== JSON.stringify(currentValues[name]);
  return Object.fromEntries(names.filter(isEdited).map((name) => [name, currentValues[name] ?? null]));
}

function updateConditionalFields(form) {
  for (const fieldset of findElements("[data-when]", form)) {
    fieldset.disabled = form.elements[fieldset.dataset.when].value !== fieldset.dataset.is;
  }
}

addDelegatedListener("change", "form[data-call]", updateConditionalFields);
addDelegatedListener("click", "[data-close]", (button) => button.closest("dialog").close());
addDelegatedListener("click", "[data-open]", (button) => {
  const dialog = button.nextElementSibling;
  updateConditionalFields(findElement("form", dialog));
  dialog.showModal();
});

// API calls

// Sends `call`, which is an `ApiCall` from api_call.rs, then loads the next page. Throws if the call fails.
async function sendApiCall(call, body, form) {
  const expandUrl = (url) => url.replace(/\{(\w+)\}/g, (_, name) => encodeURIComponent(form.elements[name].value));
  const response = await fetch(expandUrl(call.url), {
    method: call.method,
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body ?? {}),
  });
  const responseBody = response.status === 204 ? {} : await response.json();
  // A push reports its errors per message, even with a success status.
  const pushResult = responseBody.results?.[0];
  if (pushResult?.problem) throw new Error(pushResult.problem.error);
  if (!response.ok) throw new Error(responseBody.error);
  if (pushResult?.duplicate) throw new Error(`Not pushed: it is a duplicate of message ${pushResult.id}.`);
  const successMessage = call.success_message.replace("{count}", () => formatCount(responseBody.count, "message"));
  sessionStorage.setItem(TOAST_STORAGE_KEY, successMessage);
  if (call.redirect_url) location.assign(expandUrl(call.redirect_url));
  else location.reload();
}

// After success, `button` stays disabled until the next page loads, so that `action` cannot run twice.
async function runAction(button, showError, action) {
  button.disabled = true;
  try {
    await action();
  } catch (error) {
    showError(error.message);
    button.disabled = false;
  }
}

function submitForm(form, event, action) {
  event.preventDefault();
  const showError = (message) => (findElement(".form-error", form).textContent = message);
  runAction(findElement("[type=submit]", form), showError, action);
}

addDelegatedListener("submit", "form[data-call]", (form, event) =>
  submitForm(form, event, () => {
    const call = JSON.parse(form.dataset.call);
    const values = readForm(form, call.body);
    const body = call.method === "PATCH" ? computePatch(initialValuesByForm.get(form), values) : values;
    return sendApiCall(call, body, form);
  }),
);

// Shows `warning`, and runs `action` after the user types `name`.
function showConfirmationDialog(label, { name, warning }, action) {
  const dialog = findElement("#confirmation");
  const form = findElement("form", dialog);
  const submitButton = findElement("[type=submit]", dialog);
  submitButton.textContent = label;
  findElement("#confirmation-title").textContent = label;
  findElement("#confirmation-warning").textContent = warning;
  findElement("#confirmation-name").textContent = name;
  findElement(".form-error", form).replaceChildren();
  form.reset();
  // `name` can contain newlines, but a text input cannot.
  const expectedInput = name.replace(/[\r\n]/g, "");
  form.oninput = () => (submitButton.disabled = form.elements.name.value !== expectedInput);
  form.oninput();
  form.onsubmit = (event) => submitForm(form, event, action);
  dialog.showModal();
}

const listSelectedIds = () => findElements("[name=selected]:checked").map((checkbox) => checkbox.value);

addDelegatedListener("click", "button[data-call]", (button) => {
  const call = JSON.parse(button.dataset.call);
  const action = () => sendApiCall(call, call.uses_selection ? { ids: listSelectedIds() } : call.body);
  if (call.confirmation) showConfirmationDialog(button.textContent, call.confirmation, action);
  else runAction(button, showToast, action);
});

addDelegatedListener("change", "#select-all, [name=selected]", (checkbox) => {
  if (checkbox.id === "select-all") {
    for (const rowCheckbox of findElements("[name=selected]")) rowCheckbox.checked = checkbox.checked;
  }
  for (const button of findElements("[data-for-selection]")) button.disabled = listSelectedIds().length === 0;
});

addDelegatedListener("click", "[data-copy]", async (button) => {
  const block = button.previousElementSibling;
  // The Clipboard API requires a secure context. Without one, the text stays selected for manual copying.
  getSelection().selectAllChildren(block);
  await navigator.clipboard.writeText(block.textContent);
  getSelection().removeAllRanges();
  showToast("Copied");
});

addDelegatedListener("keydown", "body", (_, event) => {
  const searchInput = findElement("[type=search]");
  if (event.key !== "/" || event.target.matches("input, textarea, select") || !searchInput) return;
  event.preventDefault();
  searchInput.select();
});

// Initialization

for (const form of findElements(".settings form")) {
  updateConditionalFields(form);
  initialValuesByForm.set(form, readForm(form));
}

const liveSwitch = findElement("#live");
if (liveSwitch && findElement("[data-live]")) {
  liveSwitch.checked = sessionStorage.getItem(LIVE_STORAGE_KEY) !== "false";
  liveSwitch.onchange = () => sessionStorage.setItem(LIVE_STORAGE_KEY, liveSwitch.checked);
  runRefreshLoop(liveSwitch);
}

if (findElement("[data-scanned]")) continueSearch(findElement("#results"));

showToast(sessionStorage.getItem(TOAST_STORAGE_KEY) ?? "");
sessionStorage.removeItem(TOAST_STORAGE_KEY);
