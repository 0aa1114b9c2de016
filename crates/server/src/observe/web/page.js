// Polls the status and draws it. Text enters the page only as text nodes, never as markup.

const PERIOD_MS = 1000;
const PATIENCE_MS = 5000;
const WINDOW_SECONDS = 120;

// The statuses of the last WINDOW_SECONDS, oldest first.
let history = [];

const time = (status) => status.controller.seconds;
const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
const count = (number) => Math.round(number).toLocaleString("en");
const date = (seconds) => new Date(seconds * 1000).toLocaleString("sv");
const percent = (share) => `${Math.round(share * 100)}%`;

function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  const unit = ["B", "KiB", "MiB", "GiB", "TiB"][power];
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${unit}`;
}

function duration(seconds) {
  if (seconds < 120) return `${Math.floor(seconds)} s`;
  return seconds < 7200 ? `${Math.floor(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.map((child) => child ?? "–"));
  return node;
}

function shape(tag, attributes) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

// A series is a list of [seconds, value].
const levels = (value) => history.map((status) => [time(status), value(status)]);
const latest = (series) => series.at(-1)?.[1] ?? 0;
const peak = (series) => Math.max(0, ...series.map(([, value]) => value));

// A counter falls when its worker is replaced.
function rates(counter) {
  return history.slice(1).map((status, index) => {
    const before = history[index];
    const growth = Math.max(0, counter(status) - counter(before));
    return [time(status), growth / (time(status) - time(before))];
  });
}

function plot(series, top = peak(series)) {
  const svg = shape("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": true });
  if (series.length < 2) return svg;
  const [first, last] = [series[0][0], series.at(-1)[0]];
  const y = (value) => 97 - 94 * Math.min(1, value / (top || 1));
  const points = series.map(([at, value]) => `${(100 * (at - first)) / (last - first)},${y(value)}`);
  svg.append(
    shape("polygon", { points: ["0,100", ...points, "100,100"].join(" ") }),
    shape("polyline", { points: points.join(" ") }),
  );
  return svg;
}

function figure(title, series, format) {
  const span = duration(time(history.at(-1)) - time(history[0]));
  return element(
    "figure", "",
    element("figcaption", "", title),
    element("b", "", format(latest(series))),
    plot(series),
    element("small", "", `peak ${format(peak(series))} in ${span}`),
  );
}

// Replaces only the cells that differ, so that text can be selected while the page is live.
function fill(id, rows, whenEmpty) {
  const body = document.getElementById(id);
  const made = rows.map((cells) => element("tr", "", ...cells.map((cell) => element("td", "", ...[cell].flat()))));
  if (!made.length) {
    made.push(element("tr", "", element("td", "note", whenEmpty)));
    made[0].cells[0].colSpan = body.parentNode.tHead.rows[0].cells.length;
  }
  while (body.rows.length > made.length) body.lastChild.remove();
  made.forEach((row, index) => {
    const old = body.rows[index];
    if (!old) return body.append(row);
    if (old.cells.length !== row.cells.length) return old.replaceWith(row);
    [...row.cells].forEach((cell, column) => {
      if (!cell.isEqualNode(old.cells[column])) old.cells[column].replaceWith(cell);
    });
  });
}

function stateOf(worker) {
  if (worker.stalled) return "stalled";
  if (worker.notice) return "draining";
  return worker.waiting_for.length ? "waiting" : worker.state;
}

function workerRow(worker, index) {
  const devices = worker.device_ids;
  const busy = rates((status) => status.workers[index].busy_seconds);
  const memory = levels((status) => status.workers[index].bytes_in_use);
  const state = stateOf(worker);
  const awaited = worker.waiting_for.map((id) => `worker ${id}`).join(", ");
  const waiting = awaited && `waiting for ${awaited}`;
  const notes = [worker.stalled, waiting, worker.straggling, worker.notice].filter(Boolean);
  const limit = worker.bytes_limit ? ` of ${size(worker.bytes_limit)}` : "";
  return [
    worker.id,
    element("span", `state ${state}`, state),
    worker.host,
    worker.pid,
    worker.slice,
    devices.length > 1 ? `${devices[0]}–${devices.at(-1)}` : devices[0],
    [plot(memory), size(worker.bytes_in_use) + limit],
    [plot(busy, 1), percent(Math.min(1, latest(busy)))],
    worker.queued,
    size(worker.io.read.raw_bytes),
    size(worker.io.write.raw_bytes),
    [worker.running, ...notes.map((note) => element("div", "stall", note))],
  ];
}

function spareRow({ slot, host, pid, devices, seconds }) {
  return [slot === null ? "any worker" : `worker ${slot}`, host, pid, devices, duration(seconds)];
}

function eventRow({ time, kind, message }) {
  return [date(time), element("span", `state ${kind}`, kind), message];
}

function clientRow({ id, address, seconds, arrays, executables, queued, recovery }) {
  const { protection, is_recovering, unprotected_because, snapshot_age_seconds: age } = recovery;
  const cover = protection === "none" ? `no: ${unprotected_because}` : `from one ${protection}`;
  return [
    id, address, duration(seconds), arrays, executables, queued,
    is_recovering ? element("span", "state starting", recovery.is_suspended ? "suspended" : "recovering") : cover,
    age === null ? "none" : `${size(recovery.snapshot_bytes)}, ${duration(age)} ago`,
    recovery.recoveries,
    percent(recovery.goodput),
  ];
}

function showHealth(text, state) {
  const health = document.getElementById("health");
  if (health.textContent !== text) health.textContent = text;
  health.className = `state ${state}`;
  document.title = `byway: ${text}`;
}

function draw({ controller, workers, spares, clients, failures, errors, timeline }) {
  const up = workers.filter((worker) => worker.state === "up").length;
  showHealth(`${up} of ${workers.length} workers up`, up === workers.length ? "up" : "lost");
  document.getElementById("controller").textContent = [
    `version ${controller.version}`,
    `up ${duration(controller.seconds)}`,
    `${size(controller.relayed_bytes)} relayed`,
    `${count(controller.programs.compiled)} of ${count(controller.programs.requested)} programs compiled`,
    ...(controller.trace ? [`tracing for ${duration(controller.trace.seconds)}`] : []),
  ].join(" · ");

  const total = (value) => (status) => sum(status.workers, value);
  const stored = ({ io }) => io.read.raw_bytes + io.write.raw_bytes;
  document.getElementById("plots").replaceChildren(
    figure("Operations finished", rates(total((w) => w.finished_ops)), (n) => `${count(n)}/s`),
    figure("Queued by clients", levels((status) => sum(status.clients, (c) => c.queued)), count),
    figure("Memory in use", levels(total((w) => w.bytes_in_use)), size),
    figure("Storage IO", rates(total(stored)), (bytes) => `${size(bytes)}/s`),
  );

  fill("workers", workers.map(workerRow), "No workers");
  fill("spares", spares.map(spareRow), "No spares");
  fill("timeline", timeline.map(eventRow), "Nothing has happened");
  fill("clients", clients.map(clientRow), "No clients");
  const recent = [...failures, ...errors].sort((a, b) => b.time - a.time);
  const failureRow = (f) => [date(f.time), f.count ?? 1, f.message];
  fill("failures", recent.map(failureRow), "None");
}

function poll() {
  update().finally(() => setTimeout(poll, PERIOD_MS));
}

async function update() {
  const status = await fetch("status.json", { signal: AbortSignal.timeout(PATIENCE_MS) })
    .then((response) => (response.ok ? response.json() : response.text()))
    .catch(() => "the controller does not answer");
  const isRefusal = typeof status === "string";
  document.body.classList.toggle("stale", isRefusal);
  if (isRefusal) return showHealth(status, "lost");
  // Another controller may have taken the port.
  const isRecent = (old) =>
    old.controller.pid === status.controller.pid &&
    old.workers.length === status.workers.length &&
    time(old) < time(status) &&
    time(old) >= time(status) - WINDOW_SECONDS;
  history = [...history.filter(isRecent), status];
  draw(status);
}

poll();
