// The runner's three hooks, told apart by file name. Each takes a request to the job's worker.
// All of the job's files are read and written here, in its container, and none on the host.
"use strict";

const fs = require("fs");
const net = require("net");
const path = require("path");

const HEADER_BYTES = 5;
const OUTPUT = 1;
const env = process.env;

function attempt(work) {
  try {
    return work();
  } catch {
    return undefined;
  }
}

// Hooks are told neither the job's status nor its services' names. The runner's diagnostics are.
function diagnostics() {
  const folder = "/__runner/_diag";
  const names = attempt(() => fs.readdirSync(folder)) ?? [];
  const logs = names.filter((name) => name.startsWith("Worker_")).sort();
  return logs.map((name) => fs.readFileSync(path.join(folder, name), "utf8")).join("");
}

function jobMessage() {
  return attempt(() => JSON.parse(/\] Job message:\s*(\{.*?\n\})/s.exec(diagnostics())[1]));
}

function serviceNames() {
  const pairs = jobMessage()?.jobServiceContainers?.map ?? [];
  return pairs.map((pair) => pair.Key ?? pair.key).map((key) => String(key.lit ?? key));
}

function isFromFork() {
  const event = JSON.parse(fs.readFileSync(env.GITHUB_EVENT_PATH, "utf8"));
  const source = event.pull_request
    ? event.pull_request.head?.repo?.full_name
    : (event.workflow_run?.head_repository?.full_name ?? env.GITHUB_REPOSITORY);
  return source !== env.GITHUB_REPOSITORY;
}

function jobStarted() {
  const job = { from_fork: isFromFork(), event: env.GITHUB_EVENT_NAME };
  for (const key of ["repository", "workflow", "run_id"]) {
    job[key] = [...(env[`GITHUB_${key.toUpperCase()}`] ?? "")].slice(0, 1000).join("");
  }
  return { command: "job_started", job, env, hasContainer: Boolean(jobMessage()?.jobContainer) };
}

function jobCompleted() {
  const states = [...diagnostics().matchAll(/Current state: job state = '(\w*)'/g)];
  return { command: "job_completed", failed: states.pop()?.[1] === "Failed" };
}

// A container's user need not be the runner's, and must be able to write where steps do.
function share(variables) {
  const files = Object.values(variables ?? {})
    .map((value) => /(?:_runner_|\/github\/)file_commands\/([\w-]+)$/.exec(value)?.[1])
    .filter(Boolean)
    .map((name) => path.join(env.RUNNER_TEMP, "_runner_file_commands", name));
  for (const target of [env.GITHUB_WORKSPACE, env.RUNNER_TEMP, env.RUNNER_TOOL_CACHE, ...files]) {
    attempt(() => fs.chmodSync(target, 0o777));
  }
}

function containerRequest() {
  const { command, args, responseFile } = JSON.parse(fs.readFileSync(0, "utf8"));
  share(args?.environmentVariables);
  const names = args?.services?.length ? serviceNames() : [];
  return [{ ...args, command, serviceNames: names }, responseFile];
}

function ask(request, responseFile) {
  const socket = net.connect(path.join(__dirname, "socket"));
  let unread = Buffer.alloc(0);
  let ending;
  process.exitCode = 1; // only the worker's word makes a success

  socket.write(JSON.stringify(request) + "\n");
  socket.on("data", (data) => {
    unread = Buffer.concat([unread, data]);
    while (unread.length >= HEADER_BYTES) {
      const end = HEADER_BYTES + unread.readUInt32BE(1);
      if (unread.length < end) break;
      const body = unread.subarray(HEADER_BYTES, end);
      if (unread[0] !== OUTPUT) ending = JSON.parse(body);
      else if (!process.stdout.write(body)) socket.pause();
      unread = unread.subarray(end);
    }
  });
  process.stdout.on("drain", () => socket.resume());
  socket.on("error", (error) => console.error(`Cannot reach Fleet Agent: ${error.code}`));
  socket.on("close", () => {
    if (!ending) return console.error("The step was stopped before it had an exit status.");
    if (ending.response) fs.writeFileSync(responseFile, JSON.stringify(ending.response));
    process.exitCode = ending.status;
  });
  // The worker then stops the step, whose last output still arrives.
  for (const signal of ["SIGINT", "SIGTERM"]) process.on(signal, () => socket.end());
}

// If this hook merely failed, steps with `if: always()` would run though nobody had admitted them.
// The runner signals it only when shutting down, and then runs no more steps.
function stopJobOnFailure() {
  let isShuttingDown = false;
  process.on("SIGINT", () => (isShuttingDown = true));
  process.on("exit", (status) => {
    if (status && !isShuttingDown) process.kill(process.ppid, "SIGKILL");
  });
}

const name = path.basename(__filename, ".js");
if (name === "job_started") {
  stopJobOnFailure();
  ask(jobStarted());
} else if (name === "job_completed") {
  ask(jobCompleted());
} else {
  ask(...containerRequest());
}
