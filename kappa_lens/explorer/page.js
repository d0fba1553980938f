// The explorer's page. Users' text enters it only as text nodes and attribute values.

const COLOURS = ["#3d95dd", "#e69f00", "#19ab7e", "#d477ad", "#e0653a", "#8d7fe0", "#9aa22f", "#4fc3d4"];
const SCORED = ["#8d7fe0", "#a08c70"]; // as right and as wrong, by the option probe
const METHODS = { "kappa-portable": "Portable KAPPA", kappa: "KAPPA", "kappa-label-free": "Label-free KAPPA" };
const READERS = {
  knowledge: "Knowledge probe",
  option: "Option probe",
  prediction: "Prediction probe",
  lens: "Logit lens",
};
const OUTCOMES = ["fixed", "broken", "still wrong"];
const ALPHAS = [0, 0.1, 0.2, 0.3, 0.5, 0.7, 1, 1.5, 2, 3, 5, 7, 10, 15, 20, 30];
const REST = 350; // milliseconds without a change, after which the replies are written

const colour = (slot) => COLOURS[slot % COLOURS.length];
const tinted = (hue, strength) => `color-mix(in srgb, ${hue} ${Math.round(62 * strength)}%, transparent)`;
const percent = (share) => `${(100 * share).toFixed(1)}%`;

function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function draw(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const box = (className, ...children) => make("div", { className }, ...children);
const note = (text) => make("span", { className: "kl-note" }, text);
const field = (name, control, ...after) => {
  control.setAttribute("aria-label", name);
  return make("label", {}, note(name), control, ...after);
};

/** `entries` are [value, text] pairs. */
function fill(select, entries, value = select.value) {
  select.replaceChildren(...entries.map(([value, text]) => new Option(text, value)));
  select.value = entries.some((entry) => String(entry[0]) === String(value)) ? value : entries[0]?.[0];
  return select;
}

function set(model, values) {
  for (const [name, value] of Object.entries(values)) model.set(name, value);
  model.save_changes();
}

/** Filters and a list of the test questions, and a form for a new one. */
function picker(model, request) {
  const { prompts } = model.get("_about");
  const [outcome, category, question, order] = [1, 2, 3, 4].map(() => make("select"));
  const categories = [...new Set(prompts.map((prompt) => prompt.category))].filter((name) => name !== null);
  fill(category, [["", "all"], ...categories.sort().map((name) => [name, name])]);
  question.className = "kl-wide";

  /** Of each question that passes the filters, its first order that does. */
  function rowsWith(wanted) {
    const rows = new Map();
    prompts.forEach((prompt, row) => {
      const isWanted = !wanted || prompt.outcomes[model.get("method")] === wanted;
      const isInCategory = !category.value || prompt.category === category.value;
      if (isWanted && isInCategory && !rows.has(prompt.id)) rows.set(prompt.id, row);
    });
    return [...rows.values()];
  }

  function update() {
    const row = model.get("_row");
    const counted = (name) => [name, `${name || "all"} (${rowsWith(name).length})`];
    fill(outcome, ["", ...OUTCOMES].map(counted));
    const entries = rowsWith(outcome.value).map((n) => [n, `${prompts[n].id}: ${prompts[n].text}`]);
    const shown = entries.find(([n]) => prompts[n].id === prompts[row]?.id);
    const placeholder = ["", row === null ? "Your own question" : "No such question"];
    fill(question, shown ? entries : [placeholder, ...entries], shown?.[0] ?? "");
    const orders = prompts.flatMap((prompt, n) => (prompt.id === prompts[row]?.id ? [[n, prompt.rotation]] : []));
    fill(order, orders, row).disabled = orders.length < 2;
  }

  const pick = (row) => row !== "" && row !== undefined && request({ kind: "pick", row: Number(row) });
  outcome.onchange = category.onchange = () => {
    update();
    pick(rowsWith(outcome.value)[0]);
  };
  question.onchange = () => pick(question.value);
  order.onchange = () => pick(order.value);

  const text = make("textarea", { rows: 3 });
  const options = make("textarea", { rows: 3 });
  const ask = make("button", { type: "button" }, "Ask");
  ask.onclick = () =>
    request({ kind: "ask", text: text.value, options: options.value.split("\n").filter((line) => line.trim()) });
  const form = box("kl-row kl-form", field("New question", text), field("Options, one a line", options), ask);
  const filters = [field("In the study", outcome), ...(categories.length ? [field("Category", category)] : [])];
  const element = box(
    "kl-part",
    box("kl-row", ...filters, field("Question", question), field("Rotation", order)),
    make("details", {}, make("summary", {}, "Type a question"), form),
  );
  return { element, update, follows: ["_row", "method"] };
}

/** The prompt, coloured by a probe. It has every layer's readings, so it needs no kernel. */
function tokens(model) {
  const reader = make("select");
  const layer = make("input", { type: "range", min: 0, max: model.get("_about").depth - 1 });
  const [number, text, key] = [make("output"), box("kl-tokens"), box("kl-key")];
  let lastReader;

  function update() {
    const prompt = model.get("_prompt");
    const names = Object.keys(READERS).filter((name) => name in prompt.readings);
    const usual = model.get("method") === "kappa-portable" ? "option" : "knowledge";
    fill(reader, names.map((name) => [name, READERS[name]]), reader.value || usual);
    const reading = prompt.readings[reader.value];
    if (reading && reader.value !== lastReader) [layer.value, lastReader] = [reading.best, reader.value];
    number.value = layer.value;
    text.replaceChildren(
      ...prompt.tokens.map((token, position) => {
        const span = make("span", {}, token.replaceAll("\n", "↵\n"));
        if (!reading) return span;
        const [slot, strength] = [reading.slots, reading.strengths].map((rows) => rows[layer.value][position]);
        const isRead = reading.read.includes(position);
        const hue = slot < 0 ? SCORED[Number(strength < 0)] : colour(slot);
        span.style.background = tinted(hue, Math.abs(strength) * (isRead ? 1 : 0.45));
        span.title = `Token ${position}: ${slot < 0 ? "" : `${prompt.symbols[slot]}, `}${strength}`;
        span.className = isRead ? "kl-read" : "";
        return span;
      }),
    );
    const meanings = reader.value === "option" ? ["scored as right", "as wrong"] : prompt.symbols;
    key.replaceChildren(
      ...meanings.map((meaning, n) => swatch(reader.value === "option" ? SCORED[n] : colour(n), meaning)),
      note("It was fitted on the outlined tokens. On the others, drawn paler, it extrapolates."),
    );
  }

  reader.onchange = layer.oninput = update;
  const controls = box("kl-row", field("Colour by", reader), field("Read at layer", layer, number));
  return { element: box("kl-part", controls, text, key), update, follows: ["_prompt"] };
}

function swatch(hue, text) {
  const square = make("i");
  square.style.background = hue;
  return make("span", { className: "kl-swatch" }, square, text);
}

/** The edit's method, layer and strength, and the heads that are off. */
function controls(model) {
  const about = model.get("_about");
  const method = fill(make("select"), Object.keys(about.settings).map((name) => [name, METHODS[name]]));
  const layer = make("input", { type: "range", min: 0, max: about.depth - 1 });
  const alpha = make("input", { type: "range", min: 0, max: ALPHAS.length - 1 });
  const [layerNumber, alphaNumber, chips] = [make("output"), make("output"), box("kl-row")];
  const reset = make("button", { type: "button" }, "Study's setting");
  const headLayer = fill(make("select"), about.attention.map((n) => [n, n]));
  const head = fill(make("select"), Array.from({ length: about.heads }, (_, n) => [n, n]));
  const switchOff = make("button", { type: "button" }, "Switch off");
  const without = (pair) => model.get("heads").filter((other) => String(other) !== String(pair));

  function update() {
    const distances = ALPHAS.map((value) => Math.abs(value - model.get("alpha")));
    method.value = model.get("method");
    layer.value = layerNumber.value = model.get("layer");
    alpha.value = distances.indexOf(Math.min(...distances));
    alphaNumber.value = model.get("alpha") || "off";
    chips.replaceChildren(
      ...model.get("heads").map((pair) => {
        const onclick = () => set(model, { heads: without(pair) });
        const title = "Switch it on again";
        const text = `Layer ${pair[0]}, head ${pair[1]} is off ×`;
        return make("button", { type: "button", className: "kl-chip", title, onclick }, text);
      }),
    );
  }

  method.onchange = () => set(model, { method: method.value });
  layer.oninput = () => set(model, { layer: Number(layer.value) });
  alpha.oninput = () => set(model, { alpha: ALPHAS[alpha.value] });
  reset.onclick = () => {
    const [layer, alpha] = about.settings[model.get("method")];
    set(model, { layer, alpha, heads: [] });
  };
  switchOff.onclick = () => {
    const pair = [Number(headLayer.value), Number(head.value)];
    set(model, { heads: [...without(pair), pair] });
  };
  const element = box(
    "kl-part",
    box("kl-row", field("Edit", method), field("Edit at layer", layer, layerNumber), field("α", alpha, alphaNumber), reset),
    box("kl-row", field("Head's layer", headLayer), field("Head", head), switchOff, chips),
  );
  return { element, update, follows: ["method", "layer", "alpha", "heads"] };
}

/** Each option's probability by layer, with the edited layers shaded. */
function chart(curves, answer, edited) {
  const [width, height, left, right, top, bottom] = [400, 150, 36, 8, 8, 32];
  const last = curves[0].length - 1;
  const x = (layer) => left + ((layer + 0.5) * (width - left - right)) / (last + 1);
  const y = (share) => top + (1 - share) * (height - top - bottom);
  const label = (x, y, anchor, text) => draw("text", { x, y, "text-anchor": anchor }, text);
  const step = last > 60 ? 10 : last > 12 ? 5 : 1;
  return draw(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "Each option's probability by layer" },
    ...edited.map((layer) =>
      draw("rect", { class: "kl-edited", x: x(layer - 0.5), y: top, width: x(1) - x(0), height: y(0) - top }),
    ),
    ...[0, 0.5, 1].flatMap((share) => [
      draw("line", { x1: left, x2: width - right, y1: y(share), y2: y(share) }),
      label(left - 5, y(share) + 4, "end", `${100 * share}%`),
    ]),
    ...curves[0].flatMap((_, layer) => (layer % step ? [] : [label(x(layer), y(0) + 14, "middle", layer)])),
    label(x(last / 2), height - 3, "middle", edited.length ? "Layer (shaded: edited)" : "Layer"),
    ...curves.map((curve, slot) =>
      draw("polyline", {
        points: curve.map((share, layer) => `${x(layer)},${y(share)}`).join(" "),
        stroke: colour(slot),
        "stroke-width": slot === answer ? 3 : 1.6,
      }),
    ),
  );
}

function nextTokens(stage, prompt) {
  const rows = stage.next.flatMap(([token, share]) => {
    const [bar, slot] = [make("i"), prompt.symbols.indexOf(token.trim())];
    bar.style.width = percent(share);
    if (slot >= 0) bar.style.background = colour(slot);
    return [make("code", {}, JSON.stringify(token).slice(1, -1).replace(/^ /, "␣")), box("kl-bar", bar), note(percent(share))];
  });
  return box("kl-next", ...rows);
}

/** The unedited and the edited model, side by side. */
function sides(model) {
  const [reader, key, columns] = [make("select"), box("kl-key"), box("kl-sides")];

  function side(title, stage, reply) {
    const prompt = model.get("_prompt");
    if (!stage.curves) return box("kl-side", make("h4", {}, title), note("This edit cannot be applied here."));
    const isRight = stage.choice === prompt.answer;
    const outcome = prompt.answer === null ? "" : isRight ? ", right" : ", wrong";
    const className = `kl-badge ${prompt.answer === null ? "" : isRight ? "kl-right" : "kl-wrong"}`;
    const size = stage.norm ? note(`moves the residual by ${percent(stage.norm)}`) : "";
    return box(
      "kl-side",
      make("h4", {}, title, make("span", { className }, `picks ${prompt.symbols[stage.choice]}${outcome}`), size),
      chart(stage.curves[reader.value], prompt.answer, stage.layers ?? []),
      note("Likeliest next tokens"),
      nextTokens(stage, prompt),
      note("Reply"),
      box(reply === undefined ? "kl-reply kl-waiting" : "kl-reply", reply ?? "…"),
    );
  }

  function update() {
    const [prompt, replies] = [model.get("_prompt"), model.get("_replies")];
    const names = Object.keys(READERS).filter((name) => name in prompt.stage.curves);
    fill(reader, names.map((name) => [name, READERS[name]]), reader.value || "lens");
    const described = (option, slot) => `${prompt.symbols[slot]}: ${option}${slot === prompt.answer ? " ✓" : ""}`;
    key.replaceChildren(...prompt.options.map((option, slot) => swatch(colour(slot), described(option, slot))));
    const hooked = prompt.is_hooked ? ", with your hooks" : "";
    columns.replaceChildren(
      side(`Unedited${hooked}`, prompt.stage, replies.before),
      side(`Edited${hooked}`, model.get("_edited"), replies.after),
    );
  }

  reader.onchange = update;
  const element = box("kl-part", box("kl-row", field("Probabilities by", reader), key), columns);
  return { element, update, follows: ["_prompt", "_edited", "_replies"] };
}

function render({ model, el }) {
  const problem = make("div", { className: "kl-problem", role: "alert" });
  const root = box("kl-explorer");
  let [timer, pending] = [undefined, 0];

  function request(message) {
    root.ariaBusy = ++pending > 0;
    model.send(message);
  }

  /** The kernel answers only after every change that came before, so this also shows it busy. */
  function askForReplies() {
    clearTimeout(timer);
    timer = setTimeout(request, REST, { kind: "reply" });
  }

  const parts = [picker(model, request), tokens(model), controls(model), sides(model)];
  const listeners = [
    ...parts.flatMap((part) => part.follows.map((name) => [`change:${name}`, part.update])),
    ["change:_problem", () => (problem.textContent = model.get("_problem"))],
    ...["_prompt", "method", "layer", "alpha", "heads"].map((name) => [`change:${name}`, askForReplies]),
    ["msg:custom", () => (root.ariaBusy = (pending = Math.max(pending - 1, 0)) > 0)],
  ];
  for (const [event, listener] of listeners) model.on(event, listener);
  for (const part of parts) part.update();
  problem.textContent = model.get("_problem");
  if (model.get("_replies").after === undefined) askForReplies();
  // Or the notebook would take typed letters for its shortcuts.
  root.dataset.lmSuppressShortcuts = "true";
  root.append(parts[0].element, problem, ...parts.slice(1).map((part) => part.element));
  el.append(root);
  return () => {
    clearTimeout(timer);
    for (const [event, listener] of listeners) model.off(event, listener);
  };
}

export default { render };
