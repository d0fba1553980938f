import numpy as np
import pandas as pd
import pytest
from figures import made_up

from kappa_lens import KappaLensError, figures


@pytest.mark.parametrize(
    ("draw", "frame"),
    [
        (figures.ablation, made_up.ablation(range(5), range(3))),
        (figures.attribution, made_up.attribution(5, 3)),
        (figures.accuracy, made_up.ablation(range(5), range(3)).assign(knowledge_accuracy=0.5)),
    ],
)
def test_heat_maps_leave_unmeasured_layers_and_heads_blank(draw, frame):
    kept = frame[frame["layer"].isin([1, 4]) & frame["head"].isin([0, 2])]
    heads = next(draw(kept).select_traces({"type": "heatmap"}))
    assert (heads.x, heads.y) == ((1, 2, 3, 4), (0, 1, 2))
    assert np.argwhere(np.isfinite(heads.z)).tolist() == [[0, 0], [0, 3], [2, 0], [2, 3]]


def test_heads_have_a_colour_scale_of_their_own():
    frame = made_up.attribution(3, 2)
    figure = figures.attribution(frame.assign(gap=np.where(frame["head"].notna(), 0.1, 5)))
    assert [figure.layout[trace.coloraxis].cmax for trace in figure.data] == [5, 0.1, 5]


def test_ablation_draws_heads_as_a_map_and_layers_as_lines():
    heads, mlps = made_up.ablation(), made_up.ablation([0, 2], [None], "mlp")
    line, heat_map, dots = figures.ablation(pd.concat([heads, mlps]), column="model").data
    assert (line.x, list(line.y)) == ((0, 2), mlps["model"].tolist())
    assert (line.error_y.array[0], line.error_y.arrayminus[0]) == pytest.approx((0.2, 0.1))
    assert heat_map.z[1] == heads.query("head == 1")["model"].tolist()
    assert heat_map.zmax == -heat_map.zmin == heads["model"].abs().max()
    clear = heads.query("model > 0.1 or model < -0.2")
    assert 0 < len(clear) < len(heads)
    assert (list(dots.x), list(dots.y)) == (clear["layer"].tolist(), clear["head"].tolist())


def test_ablation_under_an_edit_gains_a_panel():
    frame = made_up.ablation()
    assert len(figures.ablation(frame).layout.annotations) == 3
    assert len(figures.ablation(frame.assign(edit=1.0)).layout.annotations) == 4
    with pytest.raises(KappaLensError, match="one kind of ablation"):
        figures.ablation(pd.concat([frame, frame]))


def test_patching_has_a_line_a_role_and_the_whole_change():
    frame = made_up.patching()
    _, last, whole = figures.patching(frame).select_traces(row=2)
    assert (last.name, list(last.y)) == ("Last token", frame["model"][3:].tolist())
    assert set(whole.y) == {0.5}


def test_interchange_sets_each_subspace_beside_its_random_control():
    frame = made_up.interchange()
    *_, jacobian, random, _ = figures.interchange(frame).data
    assert list(jacobian.y) == frame["model"][1::2].tolist()
    assert list(random.y) == frame["random"][1::2].tolist()
    assert random.line.color == jacobian.line.color


def test_rounding_is_not_drawn_as_an_effect():
    noise = made_up.ablation().assign(model=2e-8, model_low=1e-8, model_high=3e-8)
    heat_map, dots = figures.ablation(noise, column="model").data
    assert (heat_map.zmax, len(dots.x)) == (1, 0)
