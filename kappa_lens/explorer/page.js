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

/** Filters and a list of the test questions, and a form for a new one. */
function picker(kernel) {
  const { prompts } = kernel.get("_about");
  const [outcome, category, question, order] = [1, 2, 3, 4].map(() => make("select"));
  const categories = [...new Set(prompts.map((prompt) => prompt.category))].filter((name) => name !== null);
  fill(category, [["", "all"], ...categories.sort().map((name) => [name, name])]);
  question.className = "kl-wide";
  const problem = make("div", { className: "kl-problem", role: "alert" });

  /** Of each question that passes the filters, its first order that does. */
  function rowsWith(wanted) {
    const rows = new Map();
    prompts.forEach((prompt, row) => {
      const isWanted = !wanted || prompt.outcomes[kernel.get("method")] === wanted;
      const isInCategory = !category.value || prompt.category === category.value;
      if (isWanted && isInCategory && !rows.has(prompt.id)) rows.set(prompt.id, row);
    });
    return [...rows.values()];
  }

  function update() {
    const row = kernel.get("_row");
    const counted = (name) => [name, `${name || "all"} (${rowsWith(name).length})`];
    fill(outcome, ["", ...OUTCOMES].map(counted));
    const entries = rowsWith(outcome.value).map((n) => [n, `${prompts[n].id}: ${prompts[n].text}`]);
    const shown = entries.find(([n]) => prompts[n].id === prompts[row]?.id);
    const placeholder = ["", row === null ? "Your own question" : "No such question"];
    fill(question, shown ? entries : [placeholder, ...entries], shown?.[0] ?? "");
    const orders = prompts.flatMap((prompt, n) => (prompt.id === prompts[row]?.id ? [[n, prompt.rotation]] : []));
    fill(order, row === null ? [["", kernel.get("_prompt").rotation]] : orders, row);
    order.disabled = orders.length < 2;
    problem.textContent = kernel.get("_question_problem");
  }

  const pick = (row) => row !== "" && row !== undefined && kernel.request({ _row: Number(row) });
  outcome.onchange = category.onchange = () => {
    update();
    pick(rowsWith(outcome.value)[0]);
  };
  question.onchange = () => pick(question.value);
  order.onchange = () => pick(order.value);

  const text = make("textarea", { rows: 3 });
  const options = make("textarea", { rows: 3 });
  const ask = make("button", { type: "button" }, "Ask");
  ask.onclick = () => {
    const lines = options.value.split("\n").filter((line) => line.trim());
    kernel.request({ _row: null, typed: { text: text.value, options: lines } });
  };
  const form = box("kl-row kl-form", field("New question", text), field("Options, one a line", options), ask);
  const filters = [field("In the study", outcome), ...(categories.length ? [field("Category", category)] : [])];
  const element = box(
    "kl-part",
    box("kl-row", ...filters, field("Question", question), field("Rotation", order)),
    make("details", {}, make("summary", {}, "Type a question"), form),
    problem,
  );
  return { element, update, follows: ["_row", "_prompt", "_question_problem", "method"] };
}

/** The prompt, coloured by a probe. It has every layer's readings, so it needs no kernel. */
function tokens(kernel) {
  const reader = make("select");
  const layer = make("input", { type: "range", min: 0, max: kernel.get("_about").depth - 1 });
  const [number, text, key] = [make("output"), box("kl-tokens"), box("kl-key")];
  let lastReader;

  function update() {
    const prompt = kernel.get("_prompt");
    const names = Object.keys(READERS).filter((name) => name in prompt.readings);
    const usual = kernel.get("method") === "kappa-portable" ? "option" : "knowledge";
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
function controls(kernel) {
  const about = kernel.get("_about");
  const method = fill(make("select"), Object.keys(about.settings).map((name) => [name, METHODS[name]]));
  const layer = make("input", { type: "range", min: 0, max: about.depth - 1 });
  const alpha = make("input", { type: "range", min: 0, max: ALPHAS.length - 1 });
  const [layerNumber, alphaNumber, chips] = [make("output"), make("output"), box("kl-row")];
  const reset = make("button", { type: "button" }, "Study's setting");
  const headLayer = fill(make("select"), about.attention.map((n) => [n, n]));
  const head = fill(make("select"), Array.from({ length: about.heads }, (_, n) => [n, n]));
  const switchOff = make("button", { type: "button" }, "Switch off");
  const without = (pair) => kernel.get("heads").filter((other) => String(other) !== String(pair));

  function update() {
    const distances = ALPHAS.map((value) => Math.abs(value - kernel.get("alpha")));
    method.value = kernel.get("method");
    layer.value = layerNumber.value = kernel.get("layer");
    alpha.value = distances.indexOf(Math.min(...distances));
    alphaNumber.value = kernel.get("alpha") || "off";
    const distinct = new Map(kernel.get("heads").map((pair) => [String(pair), pair]));
    chips.replaceChildren(...[...distinct.values()].map(chip));
  }

  function chip(pair) {
    const onclick = () => {
      switchOff.focus(); // the chip is about to go, and the keys should stay in the explorer
      kernel.request({ heads: without(pair) });
    };
    const title = "Switch it on again";
    const text = `Layer ${pair[0]}, head ${pair[1]} is off ×`;
    return make("button", { type: "button", className: "kl-chip", title, onclick }, text);
  }

  function studySetting(name) {
    const [layer, alpha] = about.settings[name];
    return { method: name, layer, alpha };
  }

  method.onchange = () => kernel.request(studySetting(method.value));
  layer.oninput = () => kernel.request({ layer: Number(layer.value) });
  alpha.oninput = () => kernel.request({ alpha: ALPHAS[alpha.value] });
  reset.onclick = () => kernel.request({ ...studySetting(kernel.get("method")), heads: [] });
  switchOff.onclick = () => {
    const pair = [Number(headLayer.value), Number(head.value)];
    kernel.request({ heads: [...without(pair), pair] });
  };
  const element = box(
    "kl-part",
    box("kl-row", field("Edit", method), field("Edit at layer", layer, layerNumber), field("α", alpha, alphaNumber), reset),
    box("kl-row", field("Head's layer", headLayer), field("Head", head), switchOff, chips),
  );
  return { element, update, follows: SETTINGS };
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

/** `reply` is undefined until it is written, and null if that failed. */
function replyBox(reply) {
  if (reply === undefined) return box("kl-reply kl-waiting", "…");
  return box("kl-reply", reply ?? note("It could not be written."));
}

/** The unedited and the edited model, side by side, under a line that says what is running. */
function sides(kernel, status) {
  const [reader, key, columns] = [make("select"), box("kl-key"), box("kl-sides")];
  const problem = make("div", { className: "kl-problem", role: "alert" });

  function side(title, stage, reply) {
    const prompt = kernel.get("_prompt");
    if (!stage.curves) return box("kl-side", make("h4", {}, title), note("There is no answer for this setting."));
    const isRight = stage.choice === prompt.answer;
    const outcome = prompt.answer === null ? "" : isRight ? ", right" : ", wrong";
    const className = `kl-badge ${prompt.answer === null ? "" : isRight ? "kl-right" : "kl-wrong"}`;
    const size = stage.norm ? note(`moves the residual by ${percent(stage.norm)}`) : "";
    const badge = make("span", { className }, `picks ${prompt.symbols[stage.choice]}${outcome}`);
    return box(
      "kl-side",
      box("kl-heading", make("h4", {}, title, badge, size), box("kl-remark", stage.remark ?? "")),
      box(
        "kl-answer",
        chart(stage.curves[reader.value], prompt.answer, stage.layers ?? []),
        note("Likeliest next tokens"),
        nextTokens(stage, prompt),
        note("Reply"),
        replyBox(reply),
      ),
    );
  }

  function update() {
    const [prompt, replies] = [kernel.get("_prompt"), kernel.get("_replies")];
    const names = Object.keys(READERS).filter((name) => name in prompt.stage.curves);
    fill(reader, names.map((name) => [name, READERS[name]]), reader.value || "lens");
    const described = (option, slot) => `${prompt.symbols[slot]}: ${option}${slot === prompt.answer ? " ✓" : ""}`;
    key.replaceChildren(...prompt.options.map((option, slot) => swatch(colour(slot), described(option, slot))));
    const hooked = prompt.is_hooked ? ", with your hooks" : "";
    problem.textContent = kernel.get("_problem");
    columns.replaceChildren(
      side(`Unedited${hooked}`, prompt.stage, replies.before),
      side(`Edited${hooked}`, kernel.get("_edited"), replies.after),
    );
  }

  reader.onchange = update;
  const element = box("kl-part kl-results", box("kl-row", field("Probabilities by", reader), key), status, problem, columns);
  return { element, update, follows: ["_prompt", "_edited", "_replies", "_problem"] };
}

/** Or the notebook would take the keys for its shortcuts. Saving it still works. */
function keepKey(event) {
  const isSave = (event.ctrlKey || event.metaKey) && event.key === "s";
  if (!isSave) event.stopPropagation();
}

function render({ model, el }) {
  const kernel = new Kernel(model, el, redraw);
  const status = make("div", { className: "kl-status", role: "status" });
  const parts = [picker(kernel), tokens(kernel), controls(kernel), sides(kernel, status)];
  const root = box("kl-explorer", ...parts.map((part) => part.element));
  const drawnFrom = new Map();

  function redraw() {
    for (const part of parts) {
      // Only where its values have changed, since a list that is refilled closes under the pointer.
      const values = part.follows.map((name) => kernel.get(name));
      if (values.some((value, n) => value !== drawnFrom.get(part)?.[n])) part.update();
      drawnFrom.set(part, values);
    }
    const { text, isGone, isPromptOld, isEditOld } = kernel.status;
    status.textContent = text;
    root.ariaBusy = Boolean(text) && !isGone;
    root.classList.toggle("kl-gone", isGone);
    root.classList.toggle("kl-old-prompt", isPromptOld);
    root.classList.toggle("kl-old-edit", isEditOld);
  }

  root.addEventListener("keydown", keepKey);
  kernel.update();
  el.append(root);
  return () => kernel.close();
}

export default { render };
