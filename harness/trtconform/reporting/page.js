"use strict";
const data = JSON.parse(document.getElementById("results").textContent);
const PAGE = 100;
const HEAT = ["#eef1f4", "#fde9a9", "#fdd27a", "#fdb355", "#f98f3c", "#ee6530", "#d63b2b", "#ad1a2a", "#750826", "#6a1fd0"];
const SVG = new Set(["svg", "rect", "line", "text", "circle"]);

function make(tag, attributes, ...children) {
  const node = SVG.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else node.setAttribute(name, value);
  }
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

const failed = (test) => test.outcome === "failed" || test.outcome === "error";
const tone = (word) => (/^(passed|ok)/.test(word) ? "good" : /^(failed|error|slower|did not)/i.test(word) ? "bad" : /^(note|changed|plugins|-$)/.test(word) ? "faint" : "unsure");
const percent = (share) => `${Math.round(100 * share)}%`;
const relativeError = (error) => (error ? error.toExponential(1) : "0");
const signed = (ratio) => `${ratio >= 1 ? "+" : "−"}${Math.abs(100 * (ratio - 1)).toFixed(1)}%`;
const scaled = (value, units) => {
  const [size, unit] = units.find(([each]) => value >= each) ?? units.at(-1);
  return `${Number((value / size).toPrecision(3))} ${unit}`;
};
const duration = (seconds) => scaled(seconds, [[1, "s"], [1e-3, "ms"], [1e-6, "µs"]]);
const bytes = (count) => scaled(count, [[2 ** 30, "GiB"], [2 ** 20, "MiB"], [2 ** 10, "KiB"], [1, "B"]]);

// Long lists are drawn a page at a time, which keeps the page quick however many results there are.
function paged(holder, items, draw, size = PAGE) {
  let shown = 0;
  const more = make("button", { class: "more", onclick: next });
  function next() {
    holder.append(...items.slice(shown, (shown += size)).map(draw));
    more.hidden = shown >= items.length;
    more.textContent = `Show more (${(items.length - shown).toLocaleString()} left)`;
  }
  next();
  return more;
}

function table(header, items, cells, size) {
  const body = make("tbody", {});
  const more = paged(body, items, (item) => make("tr", {}, cells(item).map((cell) => make("td", {}, cell))), size);
  const head = make("thead", {}, make("tr", {}, header.map((name) => make("th", {}, name))));
  return make("div", { class: "scroll" }, make("table", {}, head, body), more);
}

function list(lines) {
  const holder = make("ul", {});
  const item = ([title, text]) => make("li", {}, make("span", { class: tone(title) }, title), `: ${text}`);
  return [holder, paged(holder, lines, item, 20)];
}

function headroom(share) {
  const meter = make("meter", { min: 0, max: 1, low: 0.15, high: 0.3, optimum: 1, value: share, "aria-label": "headroom" });
  return make("span", { class: "headroom" }, meter, percent(share));
}

function heatMap({ output, sample, rank, heat }, ranks) {
  const [width, height] = [360, 240];
  const canvas = make("canvas", { width, height, role: "img", "aria-label": `where the errors of ${output} are` });
  const pen = canvas.getContext("2d");
  const [wide, high] = [width / heat.rows[0].length, height / heat.rows.length];
  heat.rows.forEach((row, y) => [...row].forEach((level, x) => {
    pen.fillStyle = HEAT[level];
    pen.fillRect(Math.floor(x * wide), Math.floor(y * high), Math.ceil(wide), Math.ceil(high));
  }));
  pen.fillStyle = "#0b57d0";
  for (const border of heat.borders) for (let x = 0; x < width; x += 12) pen.fillRect(x, border * height - 1, 8, 2);
  const swatches = (colours) => colours.map((colour) => make("span", { style: `background:${colour}` }));
  const key = make("div", { class: "key" }, "within rounding ", swatches(HEAT.slice(0, 9)), " far off, ", swatches(HEAT.slice(9)), " NaN");
  const where = `${output}${sample ? `, sample ${sample}` : ""}${ranks > 1 ? `, on rank ${rank}` : ""}`;
  const axes = `Down: ${heat.down}. Across: ${heat.across}.${heat.borders.length ? " Dashed: the borders of the shards." : ""}`;
  return make("figure", {}, canvas, make("figcaption", {}, `${where}. ${axes}`, key));
}

// Each tick is a fortieth of the rounds; the box holds the middle half, and the dot is the median.
function distribution(timing) {
  const series = [["now", timing.quantiles], ["before", timing.change?.baseline]].filter(([, values]) => values);
  const inner = series.flatMap(([, values]) => [values[0], values[38]]);
  const [low, high] = [Math.min(...inner) * 0.99, Math.max(...inner) * 1.01];
  const x = (value) => 62 + 200 * Math.min(1, (value - low) / (high - low));
  const rows = series.map(([name, values], at) => {
    const y = series.length === 1 ? 14 : 8 + 13 * at;
    return [
      make("rect", { class: name, x: x(values[10]), y: y - 5, width: Math.max(1, x(values[30]) - x(values[10])), height: 10, opacity: 0.25 }),
      ...values.map((value) => make("line", { class: name, x1: x(value), x2: x(value), y1: y - 3, y2: y + 3, opacity: 0.5 })),
      make("circle", { class: name, cx: x(values[20]), cy: y, r: 3 }),
    ];
  });
  const ends = [make("text", { x: 56, y: 18, "text-anchor": "end" }, duration(low)), make("text", { x: 268, y: 18 }, duration(high))];
  return make("svg", { width: 326, height: 29, role: "img", "aria-label": "the rounds' times" }, rows.flat(), ends);
}

function timingFacts(timing) {
  const range = (pair, unit) => pair && `${pair[0] === pair[1] ? pair[0] : pair.join(" to ")} ${unit}`;
  return [
    `median ${duration(timing.median)}${timing.interval ? ` (${timing.interval.map(duration).join(" to ")})` : ""}`,
    timing.p90 && `p90 ${duration(timing.p90)}, p99 ${duration(timing.p99)}`,
    `${timing.rounds} rounds by ${timing.clock}${timing.cuda_graph ? " in a CUDA graph" : ""}${timing.l2 === "flushed" ? ", L2 flushed" : ""}`,
    timing.settled === false && "times had not settled in the warm-up",
    timing.enqueue && `enqueue ${duration(timing.enqueue)}`,
    timing.items_per_second && `${Math.round(timing.items_per_second).toLocaleString()} items a second`,
    timing.device_bytes && `device memory ${bytes(timing.device_bytes)}`,
    range(timing.clocks?.sm_mhz, "MHz"),
    timing.clocks?.throttled?.length && `throttled by ${timing.clocks.throttled.join(", ")}`,
  ].filter(Boolean).join("; ");
}

function details(test) {
  const checkCells = (check) => [
    check.output, check.sample, check.against, check.rank,
    check.error != null && relativeError(check.error),
    check.headroom != null ? headroom(check.headroom) : make("span", { class: tone(check.result) }, check.result),
  ];
  const header = ["output", "sample", "against", "rank", "RMS error", test.checks.some((check) => check.headroom != null) ? "headroom" : ""];
  const maps = test.checks.filter((check) => check.heat).slice(0, 4);
  return make("div", {},
    test.known && test.known !== test.cause && make("p", { class: "unsure" }, `Known issue ${test.known}`),
    test.cause && make("pre", {}, test.cause),
    test.constants?.length > 0 && make("p", { class: "faint" }, `Made constants, as TensorRT refused them as inputs: ${test.constants.join(", ")}`),
    test.decoding.map(decodingChart),
    test.layers && layersChart(test.layers),
    maps.map((check) => heatMap(check, test.ranks)),
    test.checklist.length > 0 && table(["checklist", "on", "limit", "answer"], test.checklist, (row) => row, 8),
    test.checks.length > 0 && table(header, test.checks, checkCells, 8),
    test.more_checks > 0 && make("p", { class: "faint" }, `results.json has ${test.more_checks} more, with more headroom.`),
    test.timing && make("p", {}, timingFacts(test.timing)),
    test.builds.map(([plan, origin, seconds, size]) => make("p", {}, `${plan || "plan"}: ${bytes(size)}, ${origin === "cache" ? "from the cache" : origin} in ${duration(seconds)}`)),
    test.notes.map((note) => make("p", { class: "faint" }, note)),
    test.rerun && make("pre", { class: "rerun", title: "runs it again" }, test.rerun),
    test.message && test.message !== test.cause && make("details", {}, make("summary", {}, "Traceback"), make("pre", {}, test.message)));
}

function measures(test) {
  const faint = (text) => make("span", { class: "faint headroom" }, text);
  if (test.outcome !== "passed") return test.result && faint(test.result);
  if (test.judged) return [test.error != null && faint(`error ${relativeError(test.error)}`), test.headroom != null && headroom(test.headroom)];
  return (test.workload || test.operator) && faint(test.backend === "build only" ? "built, not run" : "not judged");
}

function testRow(test, open) {
  const row = make("details", { class: "test" }, make("summary", {}, make("span", { class: tone(test.outcome) }, test.outcome), make("span", {}, test.id), measures(test)));
  const fill = () => row.children.length === 1 && row.append(details(test));
  row.addEventListener("toggle", fill);
  if (open) { fill(); row.open = true; }
  return row;
}

function testsSection() {
  const rank = (test) => (test.outcome === "xfailed" && test.operator ? -1 : test.outcome === "passed" ? (test.headroom ?? 2) : 3);
  const tests = data.tests.filter((test) => !failed(test)).sort((a, b) => rank(a) - rank(b));
  tests.unshift(...data.tests.filter(failed));
  for (const test of tests) test.words = `${test.id} ${test.cause ?? ""}`.toLowerCase();
  const search = make("input", { type: "search", placeholder: "Words in the name or message", "aria-label": "filter", oninput: show });
  const choices = Object.fromEntries(["outcome", "workload", "operator", "precision", "ranks"].filter((key) => key !== "operator" || data.operators).map((key) => {
    const values = [...new Set(tests.map((test) => test[key]).filter(Boolean))].sort((a, b) => (a < b ? -1 : 1));
    const options = values.map((value) => make("option", { value }, String(value)));
    return [key, make("select", { "aria-label": key, onchange: show }, make("option", { value: "" }, `any ${key}`), options)];
  }));
  const [count, holder] = [make("span", { class: "faint", id: "count" }), make("div", {})];
  function show() {
    const words = search.value.toLowerCase().split(/\s+/);
    const chosen = Object.entries(choices).filter(([, select]) => select.value);
    const found = tests.filter((test) => words.every((word) => test.words.includes(word)) && chosen.every(([key, select]) => String(test[key]) === select.value));
    const [rows, opened] = [make("div", {}), new Set(found.filter(failed).slice(0, 3))];
    holder.replaceChildren(rows, paged(rows, found, (test) => testRow(test, opened.has(test) || found.length === 1)));
    count.textContent = `${found.length.toLocaleString()} of ${tests.length.toLocaleString()}`;
  }
  show();
  const section = make("section", { id: "tests" }, make("h2", {}, "Tests, the closest calls first"), make("div", { class: "filter" }, search, Object.values(choices), count), holder);
  section.choose = (values) => {
    search.value = "";
    for (const [key, select] of Object.entries(choices)) select.value = values[key] ?? "";
    show();
    section.scrollIntoView();
  };
  return section;
}

function gridSection(tests) {
  const [header, ...rows] = data.grid;
  rows.sort((a, b) => b.includes("FAILED", 2) - a.includes("FAILED", 2));
  const cells = ([workload, precision, ...results]) => [workload, precision, ...results.map((text, at) => {
    const choose = () => tests.choose({ workload, precision, ranks: parseInt(header[at + 2].replace(",", "")) });
    return text === "-" ? "" : make("button", { class: tone(text), onclick: choose }, text);
  })];
  return make("section", { id: "grid" }, make("h2", {}, "Workloads"), table(["workload", "precision", ...header.slice(2)], rows, cells, 45));
}

function datasetsSection([[header, ...rows], lines, [titles, ...changed]]) {
  const toned = (row) => row.map((cell) => (/^(FAILED|inconclusive) /.test(cell) ? make("span", { class: tone(cell) }, cell) : cell));
  const samples = titles && [make("h2", {}, "The samples that changed most"), table(titles, changed, (row) => row, 12)];
  return make("section", { id: "datasets" }, make("h2", {}, "Precisions side by side"), table(header, rows, toned, 45), lines.map((line) => make("p", { class: "faint" }, line)), samples);
}

function operatorsSection(tests) {
  const { columns, rows } = data.operators;
  const shade = (result) => (/^(passed|built)/.test(result) ? "good" : /^(unsupported|not judged)/.test(result) ? "faint" : /known/.test(result) ? "unsure" : "bad");
  const weight = ([, ...cells]) => Math.max(...cells.map(([counts, fails]) => (fails ? 2 : +counts.some(([result]) => shade(result) === "unsure"))));
  const cells = ([operator, ...results]) => [operator, ...results.map(([counts, fails], at) => {
    const words = counts.flatMap(([result, count], index) => [index > 0 && ", ", make("span", { class: fails && shade(result) !== "faint" && !counts.some(([each]) => shade(each) === "bad") ? "bad" : shade(result) }, `${count} ${result}`)]);
    return counts.length > 0 && make("button", { onclick: () => tests.choose({ operator, precision: columns[at][0] }) }, words);
  })];
  const [header, ...totals] = data.totals;
  const ordered = [...rows].sort((a, b) => weight(b) - weight(a));
  const holder = make("div", {});
  const search = make("input", { type: "search", placeholder: "Operator", "aria-label": "find an operator", oninput: show });
  function show() {
    const found = ordered.filter(([name]) => name.toLowerCase().includes(search.value.trim().toLowerCase()));
    holder.replaceChildren(table(["operator", ...columns.map(([, title]) => title)], found, cells, 40));
  }
  show();
  const summed = table(header, totals, ([result, ...counts]) => [make("span", { class: shade(result) }, result), ...counts]);
  return make("section", { id: "operators" }, make("h2", {}, "Operators, the faulty ones first"), summed, make("p", { class: "filter" }, search), holder);
}

function latencySection(timed) {
  const compared = timed.some(({ timing }) => timing.change);
  const worst = ({ timing }) => -(timing.change?.ratio ?? 0);
  const cells = ({ timing, judged }) => {
    const change = timing.change;
    const figure = change && make("span", { class: change.verdict === "passed" ? "" : tone(change.verdict) }, `${signed(change.ratio)} (${signed(change.low)} to ${signed(change.high)})`);
    const remark = [timing.shared && "ranks share a device", !judged && "not judged"].filter(Boolean).join("; ");
    return [timing.name, duration(timing.median), distribution(timing), [figure, " ", make("span", { class: "unsure" }, remark)]];
  };
  const legend = make("span", {}, "rounds", compared && [": ", make("span", { class: "now" }, "now"), " above the baseline"]);
  const header = ["benchmark", "median", legend, compared ? "change" : ""];
  return make("section", { id: "latency" }, make("h2", {}, "Latency"), table(header, [...timed].sort((a, b) => worst(a) - worst(b)), cells, 25));
}

function scalingSection(several) {
  const rate = (value) => value && `${Number((value / 1e9).toPrecision(3))} GB/s`;
  const cells = ({ timing, ranks }) => {
    const bar = timing.speedup && make("meter", { min: 0, max: ranks, value: timing.speedup, "aria-label": "share of ideal scaling" });
    const speedup = bar && make("span", {}, bar, `${Number(timing.speedup.toPrecision(3))}× of ${ranks}×`);
    return [timing.name, duration(timing.median), speedup, rate(timing.bandwidth?.algorithm), rate(timing.bandwidth?.bus), timing.shared && make("span", { class: "unsure" }, "shared")];
  };
  const header = ["benchmark", "median", "speedup over one rank", "algorithm", "bus", ""];
  const caveat = several.some(({ timing }) => timing.shared) && make("p", { class: "unsure" }, "Times of ranks that share a GPU or CPU mean nothing.");
  const ordered = [...several].sort((a, b) => !a.timing.speedup - !b.timing.speedup);
  return make("section", { id: "scaling" }, make("h2", {}, "Scaling and bandwidth"), caveat, table(header, ordered, cells, 25));
}

function draw() {
  const tests = testsSection();
  const timed = data.tests.filter((test) => test.timing);
  const several = timed.filter((test) => test.ranks > 1);
  const failures = data.tests.some(failed);
  document.title = `trtconform: ${data.verdict}`;
  document.querySelector("main").append(...[
    make("h1", {}, "trtconform: ", make("span", { class: tone(data.verdict) }, data.verdict)),
    make("p", {}, data.tally, make("span", { class: "faint" }, ` · started ${data.started}`)),
    make("p", { class: data.environment.backend === "cpu" ? "unsure" : "" }, data.headline),
    data.gate && make("section", { id: "gate" }, make("h2", {}, "Gate: ", make("span", { class: tone(data.gate.verdict) }, data.gate.verdict)), list(data.gate.lines)),
    data.grid.length > 0 && gridSection(tests),
    data.datasets[0].length > 0 && datasetsSection(data.datasets),
    data.operators && operatorsSection(tests),
    data.remarks.length > 0 && make("section", { id: "remarks" }, make("h2", {}, "Notes, and what was not checked"), list(data.remarks)),
    failures && tests,
    timed.length > 0 && latencySection(timed),
    several.length > 0 && scalingSection(several),
    !failures && tests,
    make("section", {}, make("h2", {}, "Environment"), table(["", "version"], Object.entries(data.environment), (pair) => pair)),
  ].filter(Boolean));
}

draw();
