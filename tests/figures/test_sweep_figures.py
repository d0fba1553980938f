import pandas as pd
import pytest
from figures import made_up

from kappa_lens import KappaLensError, figures

INELIGIBLE = "Pushes the model off the options"


@pytest.fixture
def sweep():
    columns = ["fold", "first_layer", "alpha", "accuracy", "eligible", "chosen_overall"]
    rows = [
        (0, 4, 1, 0.6, True, False),
        (0, 5, 1, 0.5, True, True),
        (1, 4, 1, 0.2, True, False),
        (1, 5, 1, 0.8, True, False),
        (0, 4, 30, 0.9, False, False),
        (1, 4, 30, 0.7, False, False),
    ]
    edits = pd.DataFrame(rows, columns=columns).assign(method="kappa-1", n_layers=1, beta=0)
    others = pd.DataFrame(
        {"fold": [0, 1, 0], "method": ["base", "base", "caa"], "accuracy": [0.3, 0.4, 1.0]}
    )
    return pd.concat([edits, others.assign(n_layers=1, first_layer=4, alpha=1, beta=0)])


def named(figure):
    return {trace.name: trace for trace in figure.data}


def centre(path):
    points = [point for point in path if point is not None]
    return (min(points) + max(points)) / 2


def test_a_cell_is_the_mean_over_folds_of_each_folds_best_layer(sweep):
    unmarked = figures.strength_sweep(sweep.assign(chosen_overall=False))
    assert named(unmarked)["1 layer"].z[0] == pytest.approx([0.7, 0.8])
    figure = figures.strength_sweep(sweep)
    assert named(figure)["1 layer"].z[0] == pytest.approx([0.65, 0.8])  # with the chosen one's 0.5
    assert figure.layout.xaxis.ticktext == ("1", "30")
    assert centre(named(figure)["Chosen in a fold"].x) == pytest.approx(0)
    assert [round(x) for x in named(figure)[INELIGIBLE].x] == [1]


def test_each_number_of_layers_has_its_own_heat_map():
    maps = list(figures.strength_sweep(made_up.sweep()).select_traces({"type": "heatmap"}))
    assert [heat_map.name for heat_map in maps] == ["1 layer", "3 layers", "6 layers"]
    assert maps[1].z[2][1] == pytest.approx(0.85 - 0.3 / (2 + 4) - 0.06)


def test_layer_sweep_shows_the_best_eligible_setting_and_the_model(sweep):
    lines = named(figures.layer_sweep(sweep))
    assert lines["1 layer"].x == (4, 5)
    assert lines["1 layer"].y == pytest.approx((0.4, 0.65))
    assert lines["Model"].y == pytest.approx((0.35, 0.35))
    assert lines["Chosen in a fold"].x == (5,)
    assert INELIGIBLE not in lines


def test_one_ring_and_one_box_mark_the_chosen_setting_at_its_own_accuracy():
    sweep = made_up.sweep()
    (accuracy,) = sweep.query("chosen_overall == True")["accuracy"]
    lines = named(figures.layer_sweep(sweep))
    assert (lines["Chosen"].x, lines["Chosen"].y) == ((18,), (accuracy,))
    assert accuracy < lines["3 layers"].y[1]  # a stronger edit scored higher there
    (box,) = figures.strength_sweep(sweep).select_traces({"name": "Chosen"})
    assert (box.yaxis, centre(box.x), centre(box.y)) == ("y2", 2, 1)


@pytest.mark.parametrize("draw", [figures.layer_sweep, figures.strength_sweep])
def test_nothing_is_marked_where_no_edit_was_chosen(draw):
    assert "Chosen" not in named(draw(made_up.sweep().assign(chosen_overall=False)))


def test_one_setting_for_each_number_of_layers_is_drawn_by_that_number():
    paper = made_up.sweep().query("chosen == True")
    figure = figures.layer_sweep(paper)
    assert named(figure)["KAPPA"].x == (1, 3, 6)
    assert figure.layout.xaxis.title.text == "Number of edited layers"
    assert figures.strength_sweep(paper).layout.coloraxis.cmax == paper["accuracy"].max()


def test_a_sweep_without_kappa_is_refused(sweep):
    with pytest.raises(KappaLensError, match="no kappa-N rows"):
        figures.strength_sweep(sweep[sweep["method"] != "kappa-1"])
