"""Panels by category, and the differences between studies."""

import pandas as pd
import pytest
from figures import made_up

from kappa_lens import KappaLensError, figures


def panels(figure):
    return [figures.panel(figure, number) for number in range(len(list(figure.select_xaxes())))]


def named(figure, name):
    return next(trace for trace in figure.data if trace.name == name)


@pytest.mark.parametrize("count", [1, 3, 10])
def test_each_category_has_a_panel_with_its_own_lines(count):
    frame = made_up.by_category(count)
    figure = figures.accuracy(frame)
    assert len(panels(figure)) == count
    for panel, (category, rows) in zip(panels(figure), frame.groupby("category"), strict=True):
        assert panel.layout.annotations[0].text == f"{category} (n = 20)"
        assert list(named(panel, "Knowledge probe").y) == rows["knowledge_accuracy"].tolist()
        assert named(panel, "Model").y[0] == pytest.approx(rows["model_accuracy"].iloc[0])
    listed = [trace.name for trace in figure.data if trace.showlegend]
    assert sorted(listed) == ["Chance", "Knowledge probe", "Logit lens", "Model"]


def test_both_measures_of_the_gap_get_their_panels_and_their_own_scale():
    frame = made_up.by_category(2)
    figure = figures.gap(frame)
    expected = [rows[c].tolist() for c in ("agr", "kld") for _, rows in frame.groupby("category")]
    assert [list(panel.data[0].y) for panel in panels(figure)] == expected
    assert [axis.matches for axis in figure.select_yaxes()] == ["y", "y", "y3", "y3"]


def test_a_frame_of_your_own_is_divided_by_the_column_that_you_name():
    frame = pd.concat(made_up.layers(3).assign(model=name) for name in "ab")
    assert len(panels(figures.accuracy(frame, by="model"))) == 2
    with pytest.raises(KappaLensError, match="several rows"):
        figures.accuracy(frame)
    with pytest.raises(KappaLensError, match="no column 'category'"):
        figures.accuracy(frame, by="category")


def test_an_overlay_of_divided_frames_has_each_study_in_each_panel():
    small, large = made_up.by_category(3), made_up.by_category(3, depth=8)
    last = panels(figures.overlay({"small": small, "large": large[::-1]}))[-1]
    assert list(named(last, "large").y) == large["knowledge_accuracy"][-8:].tolist()
    assert list(named(last, "small").y) == small["knowledge_accuracy"][-6:].tolist()
    for other in (made_up.by_category(2), made_up.layers(3)):
        with pytest.raises(KappaLensError, match=r"different values|not divided alike"):
            figures.overlay({"small": small, "other": other})


def test_a_few_studies_are_lines_with_bands_and_an_angle():
    frame = made_up.comparison(["tuned", "hooked"])
    accuracy, _, angle = panels(figures.comparison(frame))
    rows = frame.query("study == 'hooked' and measure == 'knowledge_accuracy'")
    assert list(named(accuracy, "hooked").y) == rows["difference"].tolist()
    assert accuracy.data[-1].y[0] == rows["difference_low"].iloc[0]
    assert list(named(angle, "hooked").y) == rows["knowledge_angle"].tolist()
    assert len(panels(figures.comparison(frame.assign(knowledge_angle=None)))) == 2
    with pytest.raises(KappaLensError, match="measure is 'cka'"):
        figures.comparison(frame, measure="cka")


def test_many_checkpoints_are_a_heat_map_in_their_own_order():
    steps = [1, 2, 10, 100, 1000, 20000]
    frame = made_up.comparison(steps)
    figure = figures.comparison(frame, measure="gap")
    heat_map, dots = figure.data
    rows = frame.query("measure == 'gap'")
    assert [value for row in heat_map.z for value in row] == rows["difference"].tolist()
    assert list(figure.layout.yaxis.ticktext) == list(map(str, steps))
    assert 0 < len(dots.x) == (rows["difference_low"] > 0).sum() < len(rows)
    assert figures.comparison(frame, heat_map=False).data[0].type == "scatter"
