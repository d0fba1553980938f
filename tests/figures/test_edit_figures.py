import numpy as np
import pytest
from figures import made_up

from kappa_lens import KappaLensError, figures


def test_coordinates_split_prompts_by_stage_and_outcome():
    frame = made_up.coordinates()
    figure = figures.coordinates(frame)
    (points,) = figure.select_traces({"name": "Model wrong"}, col=2)
    rows = frame.query("stage == 'after' and not correct")
    assert list(points.x) == rows["knowledge"].tolist()
    assert list(points.y) == rows["prediction"].tolist()
    assert sum(len(trace.x) for trace in figure.data) == len(frame)
    assert [a.text for a in figure.layout.annotations] == ["Before the edit", "After the edit"]


def test_an_unknown_stage_is_refused():
    with pytest.raises(KappaLensError, match="'before' or 'after'"):
        figures.coordinates(made_up.coordinates().assign(stage="during"))


def test_methods_show_gains_in_points_with_uneven_intervals():
    figure = figures.methods(made_up.methods())
    (kappa,) = figure.select_traces({"name": "kappa"})
    drawn = (*kappa.x, *kappa.error_x.arrayminus, *kappa.error_x.array)
    assert drawn == pytest.approx((41, 6, 5))
    assert figure.layout.yaxis.ticktext[kappa.y[0]] == "kappa"
    assert "Accuracy 82.0%" in kappa.hovertemplate


def test_attribution_places_every_row_once():
    frame = made_up.attribution(3, 2)
    layers, heads, rest = figures.attribution(frame).data
    assert layers.y == ("Attention", "MLP", "Edit")
    assert layers.z[1] == frame.query("component == 'mlp'")["gap"].tolist()
    assert heads.z[1] == frame.query("head == 1")["gap"].tolist()
    assert rest.z[0][rest.x.index("Bias")] == frame["gap"].iloc[-1]
    total = sum(np.nansum(trace.z) for trace in (layers, heads, rest))
    assert total == pytest.approx(frame["gap"].sum())


def test_attribution_colours_are_centred_and_not_washed_out_by_a_bias_or_an_edit():
    frame = made_up.attribution(3, 2)
    outside = frame["component"].isin(["bias", "edit"])
    frame["gap"] = np.where(outside, 50, -2)
    colours = figures.attribution(frame).layout.coloraxis
    assert (colours.cmin, colours.cmax) == (-2, 2)


def test_question_has_a_panel_for_each_reader_and_stage():
    frame = made_up.question(4)
    figure = figures.trace(frame)
    wrong, right, _ = figure.select_traces(row=2, col=2)
    rows = frame.query("stage == 'after' and reader == 'prediction' and option == 'B'")
    assert (right.name, list(right.y)) == ("B: a pear (right)", rows["probability"].tolist())
    assert right.line.width > wrong.line.width
    unedited = figures.trace(frame.query("stage == 'before'"))
    assert [annotation.text for annotation in unedited.layout.annotations] == ["Before the edit"]
