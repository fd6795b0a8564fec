// Stands in for actions/setup-python, which finds a Python in the tool cache in this way.
const fs = require("fs");
const path = require("path");

const wanted = process.env["INPUT_PYTHON-VERSION"];
const pythons = path.join(process.env.RUNNER_TOOL_CACHE, "Python");
const found = fs
  .readdirSync(pythons)
  .filter((version) => version.startsWith(`${wanted}.`))
  .map((version) => path.join(pythons, version, "x64"))
  .find((folder) => fs.existsSync(`${folder}.complete`));
if (!found) throw new Error(`Python ${wanted} is not in the tool cache.`);

fs.appendFileSync(process.env.GITHUB_ENV, `pythonLocation=${found}\n`);
fs.appendFileSync(process.env.GITHUB_PATH, `${found}/bin\n`);
