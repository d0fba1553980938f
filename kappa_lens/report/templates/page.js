const darkScreen = matchMedia("(prefers-color-scheme: dark)");
const root = document.documentElement;
let unfoldedForPrint = [];

// Only values under a colour's key are replaced, since a user's text may also read "white".
function recoloured(value, colours, isColour = false) {
  if (Array.isArray(value)) return value.map(item => recoloured(item, colours, isColour));
  if (value && typeof value === "object") {
    return Object.fromEntries(Object.entries(value).map(
      ([key, item]) => [key, recoloured(item, colours, key.includes("color"))]));
  }
  return isColour && Object.hasOwn(colours, value) ? colours[value] : value;
}

function draw(plot) {
  const isDark = darkScreen.matches && !root.classList.contains("printing");
  const figure = recoloured(figures[plot.id.replace("plot-", "")], isDark ? darkColours : {});
  // Without dragging, a swipe over a figure scrolls the page.
  Plotly.newPlot(plot, figure.data, {...figure.layout, dragmode: false},
    {responsive: true, displaylogo: false, modeBarButtons: [["toImage"]],
     toImageButtonOptions: {filename: plot.id, scale: 3}});
}

// A figure takes its width from the page, so a folded one waits until it is shown.
function drawShown() {
  document.querySelectorAll(".plot:empty:not(details:not([open]) *)").forEach(draw);
}

function drawAgain() {
  for (const plot of document.querySelectorAll(".plot:not(:empty)")) {
    Plotly.purge(plot);
    plot.replaceChildren();
  }
  drawShown();
}

function unfoldTarget() {
  for (const details of document.querySelectorAll(":target > details")) details.open = true;
  drawShown();
}

// Paper gets every section, with the figures drawn light and at its own width.
addEventListener("beforeprint", () => {
  root.classList.add("printing");
  unfoldedForPrint = [...document.querySelectorAll("details:not([open])")];
  for (const details of unfoldedForPrint) details.open = true;
  drawAgain();
});
addEventListener("afterprint", () => {
  root.classList.remove("printing");
  for (const details of unfoldedForPrint) details.open = false;
  drawAgain();
});
darkScreen.addEventListener("change", () => root.classList.contains("printing") || drawAgain());
document.addEventListener("toggle", drawShown, true);
addEventListener("hashchange", unfoldTarget);
addEventListener("load", unfoldTarget);
drawShown();
