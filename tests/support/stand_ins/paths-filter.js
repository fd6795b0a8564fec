// Stands in for dorny/paths-filter, with one filter of folders. The real one asks GitHub which
// files a pull request changes; here they are the changes in the working tree.
const fs = require("fs");
const { execSync } = require("child_process");

const { INPUT_FILTERS: filters, "INPUT_PREDICATE-QUANTIFIER": quantifier } = process.env;
const name = filters.split(":")[0];
const rules = [...filters.matchAll(/- '(!?)(.*)\*\*'/g)];
const changed = execSync("git diff --name-only HEAD").toString().split("\n").filter(Boolean);
const matches = (file) => rules[quantifier](([, not, folder]) => file.startsWith(folder) === !not);

console.log(`changed: ${changed.join(" ")}`);
fs.appendFileSync(process.env.GITHUB_OUTPUT, `${name}=${changed.some(matches)}\n`);
