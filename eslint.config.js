// `scripts/test lint` installs these packages and sets NODE_PATH.
const js = require("@eslint/js");
const globals = require("globals");

const BROWSER_FILES = ["crates/**/*.js"];

module.exports = [
  js.configs.recommended,
  { files: BROWSER_FILES, languageOptions: { globals: globals.browser } },
  { ignores: BROWSER_FILES, languageOptions: { sourceType: "commonjs", globals: globals.node } },
];
