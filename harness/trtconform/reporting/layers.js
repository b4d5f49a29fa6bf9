"use strict";
// Error against depth. Each kernel has a dot at its error and a dash at its limit; a click or an arrow key picks one.
function layersChart({ title, sample, steps }) {
  const [width, height, left, top, bottom] = [960, 240, 46, 8, 22];
  const figures = steps.flatMap((step) => [step.error, step.limit]).filter((value) => value > 0);
  const low = Math.max(-10, Math.floor(Math.log10(Math.min(1, ...figures))));
  const high = Math.max(low + 1, Math.min(1, Math.ceil(Math.log10(Math.max(1e-9, ...figures)))));
  const y = (value) => top + (height - top - bottom) * Math.min(1, Math.max(0, (high - Math.log10(value ?? Infinity)) / (high - low)));
  const slot = (width - left) / steps.length;
  const x = (at) => left + slot * (at + 0.5);

  const decades = Array.from({ length: high - low + 1 }, (_, at) => low + at).flatMap((power) => [
    make("line", { class: "rule", x1: left, x2: width, y1: y(10 ** power), y2: y(10 ** power) }),
    make("text", { x: left - 6, y: y(10 ** power) + 4, "text-anchor": "end" }, `1e${power}`),
  ]);
  const ends = [
    make("text", { x: left, y: height - 4 }, "kernel 1"),
    make("text", { x: width, y: height - 4, "text-anchor": "end" }, `kernel ${steps.length}`),
  ];
  const marks = steps.flatMap((step, at) => {
    const failing = step.status !== "passed";
    const reach = Math.min(slot * 0.45, 14);
    return [
      step.limit > 0 && make("line", { class: "before", x1: x(at) - reach, x2: x(at) + reach, y1: y(step.limit), y2: y(step.limit), "stroke-width": 2 }),
      make("circle", { class: failing ? "beyond" : "now", cx: x(at), cy: y(step.error), r: failing ? 5 : Math.min(3, Math.max(1, slot / 3)), "fill-opacity": step.sharp || failing ? 1 : 0 }),
    ];
  });

  const cursor = make("rect", { class: "cursor", y: top, width: Math.max(slot, 3), height: height - top - bottom });
  const facts = make("pre", { "aria-live": "polite" });
  let picked = 0;
  function pick(at) {
    picked = Math.min(steps.length - 1, Math.max(0, at));
    const step = steps[picked];
    cursor.setAttribute("x", x(picked) - Math.max(slot, 3) / 2);
    const verdict = step.problem || `uses ${percent(step.usage)} of its budget, with an error of ${relativeError(step.error)}`;
    const caveat = step.sharp ? [] : ["It has too many nodes, or too wide a budget, to count as judged."];
    const listed = (name, names) => (names.length ? [`${name}:`, ...names.map((text) => `  ${text}`)] : []);
    facts.textContent = [`kernel ${picked + 1}: tensor ${step.tensor} ${verdict}`, ...caveat, ...listed("kernels", step.kernels), ...listed("nodes", step.nodes)].join("\n");
  }
  function onclick(event) {
    const box = chart.getBoundingClientRect();
    pick(Math.floor((((event.clientX - box.left) * width) / box.width - left) / slot));
  }
  function onkeydown(event) {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (move) {
      event.preventDefault();
      pick(picked + move);
    }
  }
  const label = "the error of each kernel, and its limit";
  const chart = make("svg", { viewBox: `0 0 ${width} ${height}`, tabindex: 0, role: "img", "aria-label": label, onclick, onkeydown }, cursor, decades, ends, marks);
  const failing = steps.findIndex((step) => step.status !== "passed");
  const most = Math.max(...steps.map((step) => step.usage ?? 0));
  pick(failing >= 0 ? failing : steps.findIndex((step) => step.usage === most));
  const caption = `Steps${sample ? ` on the sample ${sample}` : ""}: ${title}. Dots: the RMS error of each, from the engine's own inputs to it. Dashes: its limit. Click one for its kernels and nodes.`;
  return make("figure", { class: "layers" }, make("figcaption", {}, caption), chart, facts);
}
