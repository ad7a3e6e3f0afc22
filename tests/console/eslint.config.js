import js from "@eslint/js";

const markupSinks = ["innerHTML", "insertAdjacentHTML", "setHTMLUnsafe"];

export default [
  js.configs.recommended,
  {
    rules: {
      eqeqeq: "error",
      "prefer-const": "error",
      // The type check knows the browser's names.
      "no-undef": "off",
      // Names and bodies stay text.
      "no-restricted-properties": ["error", ...markupSinks.map((property) => ({ property }))],
    },
  },
];
