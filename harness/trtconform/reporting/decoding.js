"use strict";
// One prompt's decoding: the error of each token's logits, and under it the time that the token took.
function decodingChart({ sample, batch, steps, first_wrong_step: wrong, first_wrong_output: output }) {
  const [width, height, left, top, bottom] = [960, 130, 64, 16, 22];
  const slot = (width - left) / steps.length;
  const x = (at) => left + slot * (at + 0.5);

  function plot(title, values, label, isWrong) {
    const known = values.filter((value) => value > 0);
    const low = Math.floor(Math.log10(Math.min(...known, 1)));
    const high = Math.max(low + 1, Math.ceil(Math.log10(Math.max(...known, 10 ** low))));
    const y = (value) => top + (height - top - bottom) * Math.min(1, Math.max(0, (high - Math.log10(value ?? Infinity)) / (high - low)));
    const decades = Array.from({ length: high - low + 1 }, (_, at) => low + at).flatMap((power) => [
      make("line", { class: "rule", x1: left, x2: width, y1: y(10 ** power), y2: y(10 ** power) }),
      make("text", { x: left - 6, y: y(10 ** power) + 4, "text-anchor": "end" }, label(power)),
    ]);
    const dots = values.map((value, at) => make("circle", { class: isWrong(at) ? "beyond" : "now", cx: x(at), cy: y(value), r: Math.min(3, Math.max(1, slot / 3)) }));
    return make("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": title },
      decades, dots,
      make("text", { x: left, y: 10 }, title),
      make("text", { x: left, y: height - 4 }, "prefill"),
      make("text", { x: width, y: height - 4, "text-anchor": "end" }, `token ${steps.length - 1}, on a past of ${steps.at(-1).past}`));
  }

  const mean = (key) => steps.slice(1).reduce((sum, step) => sum + (step[key] ?? Infinity), 0) / (steps.length - 1);
  const verdict = wrong == null ? "" : ` First wrong ${wrong ? `at token ${wrong}` : "in the prefill"}${output ? `, in ${output}` : ""}.`;
  const caption = `Decoding ${sample}, batch ${batch}: top-1 agreement ${percent(mean("top1"))}, KL divergence ${relativeError(mean("kl"))}.${verdict}`;
  return make("figure", { class: "layers decoding" },
    make("figcaption", {}, caption),
    plot("RMS error of the logits", steps.map((step) => step.error), (power) => `1e${power}`, (at) => wrong != null && at >= wrong),
    plot("latency of one run", steps.map((step) => step.seconds), (power) => duration(Number(`1e${power}`)), () => false));
}
