"""Bands, overlays, and figures at a paper's size."""

import json

import pandas as pd
import pytest
from figures import made_up
from playwright.sync_api import sync_playwright
from report.browser import chromium

import kappa_lens as kl
from kappa_lens import figures
from kappa_lens.figures.export import drawing_script, figure_data

# Each pair of texts that overlap, and each text that is cut off or too small to read in print.
FAULTS = """plot => {
    const frame = plot.querySelector(".main-svg").getBoundingClientRect(), faults = [];
    const texts = [...plot.querySelectorAll("text")].filter(text => text.textContent.trim());
    const areas = [...plot.querySelectorAll(".nsewdrag")].map(e => e.getBoundingClientRect());
    const meet = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1
        && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 2;
    texts.forEach((text, index) => {
        const box = text.getBoundingClientRect(), name = text.textContent;
        if (box.left < frame.left - 1 || box.right > frame.right + 1 || box.top < frame.top - 1
            || box.bottom > frame.bottom + 1) faults.push(`${name} is cut off`);
        if (parseFloat(text.style.fontSize) < 10) faults.push(`${name} is too small`);
        if (text.closest(".legend") && areas.some(area => meet(area, box)))
            faults.push(`${name} lies on a plot`);
        for (const other of texts.slice(0, index))
            if (meet(box, other.getBoundingClientRect()))
                faults.push(`${name} on ${other.textContent}`);
    });
    return faults;
}"""


def banded(frame, *columns):
    ends = {f"{c}_low": frame[c] - 0.05 for c in columns}
    return frame.assign(**ends, **{f"{c}_high": frame[c] + 0.02 for c in columns})


def bands(figure):
    return [trace for trace in figure.data if trace.name is None]


@pytest.mark.parametrize(
    ("name", "column"), [("accuracy", "knowledge_accuracy"), ("gap", "kld"), ("geometry", "cka")]
)
def test_a_band_runs_along_its_line_and_hides_with_it(name, column):
    plain, frame = made_up.layers(4), banded(made_up.layers(4), column)
    before, after = (getattr(figures, name)(given) for given in (plain, frame))
    (band,) = bands(after)
    assert band.y == (*frame[f"{column}_low"], *frame[f"{column}_high"][::-1])
    line = next(trace for trace in after.data if trace.y == tuple(frame[column]))
    assert (band.legendgroup, band.yaxis) == (line.legendgroup, line.yaxis)
    assert [trace.name for trace in after.data[:-1]] == [trace.name for trace in before.data]


def test_a_studys_layer_figures_all_have_bands(study):
    for name in ("accuracy", "gap", "geometry"):
        assert bands(getattr(figures, name)(study.layers))
    assert bands(figures.layer_sweep(study.sweep))


def test_overlay_draws_each_model_and_the_range_of_several_seeds():
    seeds = [made_up.layers(3, peak=peak).assign(model_accuracy=peak / 2) for peak in (0.6, 0.9)]
    stacked = pd.concat([frame.assign(seed=n) for n, frame in enumerate(seeds)])
    for given in (seeds, stacked):
        figure = figures.overlay({"one": made_up.layers(3), "many": given})
        lines = {trace.name: trace.y for trace in figure.data}
        assert (lines["one: model"][0], lines["many: model"][0]) == pytest.approx((0.41, 0.375))
        low, high = (frame["knowledge_accuracy"] for frame in seeds)
        assert lines["many"] == pytest.approx(((low + high) / 2).tolist())
        assert bands(figure)[0].y == (*low, *high[::-1])
    with pytest.raises(kl.KappaLensError, match="'mixed' have other layers"):
        figures.overlay({"mixed": [made_up.layers(3), made_up.layers(4)]})


def test_a_trace_shows_its_question_and_its_edited_layers(model, probes, kappa):
    question = kl.Question("Is <b>this</b> $it$?", ["yes", "no"], 0)
    figure = figures.trace(kl.trace_question(model, probes, question, edit=kappa))
    assert figure.layout.title.text == "Is &lt;b&gt;this&lt;/b&gt; &#36;it&#36;?"
    shaded = {(shape.xref, shape.x0 + 0.5) for shape in figure.layout.shapes}
    assert shaded == {(axis, layer) for axis in ("x2", "x4", "x6") for layer in (1, 2)}


def test_a_panel_keeps_its_data_titles_and_legend():
    whole = figures.geometry(made_up.layers(5))
    before, cka = whole.to_json(), figures.panel(whole, 1)
    assert [trace.y for trace in cka.data] == [t.y for t in whole.data if t.yaxis == "y2"]
    assert all(trace.showlegend for trace in cka.data)
    assert (cka.layout.yaxis.title.text, cka.layout.yaxis.domain) == ("CKA (0 to 1)", (0, 1))
    assert figures.for_paper(whole).layout.width == 3.25 * 96
    assert figures.panel(figures.for_paper(whole, columns=2), 0).layout.width == 6.75 * 96
    assert whole.to_json() == before
    corner = figures.panel(figures.trace(made_up.question(3)), 1).layout
    assert (corner.xaxis.title.text, corner.yaxis.title.text[:9]) == ("Layer", "Knowledge")
    with pytest.raises(kl.KappaLensError, match="no panel 2; use 0 to 1"):
        figures.panel(whole, 2)
    with pytest.raises(kl.KappaLensError, match="give 1 or 2"):
        figures.for_paper(whole, columns=3)


@pytest.mark.slow
def test_at_column_width_no_text_collides_or_is_cut_off(study):
    layers = made_up.layers().assign(prediction_jacobian_angle=60, jacobian_unembedding_angle=40)
    drawn = {
        "accuracy": figures.accuracy(study.layers),
        "gap": figures.gap(layers),
        "geometry": figures.geometry(layers),
        "overlay": figures.overlay({"A model with a long name": layers, "Another": layers}),
        "trace": figures.trace(made_up.question(30).assign(question="Which one is it? " * 5)),
        "methods": figures.methods(study.methods),
        "layer_sweep": figures.layer_sweep(made_up.sweep()),
        "ablation": figures.ablation(made_up.ablation()),
        "patching": figures.patching(made_up.patching()),
    }
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium()) as browser,
    ):
        page = browser.new_page()
        page.set_content(f"<div id='plot'></div><script>{drawing_script()}</script>")

        def faults(figure):
            page.evaluate(f"() => Plotly.newPlot('plot', {json.dumps(figure_data(figure))}) && 0")
            return page.locator("#plot").evaluate(FAULTS)

        assert faults(figures.geometry(layers).update_layout(width=312, height=330))
        found = {
            (name, columns): faults(figures.for_paper(figure, columns=columns))
            for name, figure in drawn.items()
            for columns in (1, 2)
        }
    assert not {case: faults for case, faults in found.items() if faults}


def test_the_tokens_and_the_reply_are_drawn_as_text(model, probes):
    question = kl.Question("<b>$x$", ["<i>", "b"])
    frame = kl.trace_tokens(model, probes, question)
    figure = figures.tokens(frame)
    assert "&lt;b&gt;&#36;x&#36;" in "".join(figure.data[-1].text)
    shown = frame.query("reader == 'knowledge' and layer == @probes.best_layer")
    strengths = [
        pair[1] for bars in figure.select_traces({"type": "bar"}) for pair in bars.customdata
    ]
    assert sorted(strengths) == sorted(shown["strength"])
    reply = kl.trace_reply(model, probes, question).assign(token="<b>", reply="<b>")
    assert figures.reply(reply).data[0].x == tuple(reply["probability"])
    assert "<b>" not in str(figures.reply(reply).to_dict())
