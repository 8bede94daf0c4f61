import js from "@eslint/js";
import globals from "globals";

const MARKUP = ["innerHTML", "outerHTML", "insertAdjacentHTML", "setHTMLUnsafe", "createContextualFragment", "srcdoc"];
const message = "Users' text must stay text. Build elements with h() from dom.js.";

export default [
  js.configs.recommended,
  {
    languageOptions: { globals: globals.browser },
    rules: {
      eqeqeq: "error",
      "max-lines": ["error", 400],
      "no-console": "error",
      "no-eval": "error",
      "no-implied-eval": "error",
      "no-new-func": "error",
      // A misspelt local would otherwise pass as one of these properties of the window.
      "no-restricted-globals": ["error", "close", "confirm", "event", "focus", "name", "open", "status", "top"],
      "no-restricted-properties": [
        "error",
        ...MARKUP.map((property) => ({ property, message })),
        { object: "document", property: "write", message },
      ],
      "no-var": "error",
      "prefer-const": "error",
    },
  },
];
