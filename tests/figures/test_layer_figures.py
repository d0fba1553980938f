import numpy as np
import pandas as pd
import pytest
from figures import made_up

from kappa_lens import KappaLensError, figures


def traces(figure, name):
    return list(figure.select_traces({"name": name}))


def test_accuracy_draws_both_readers_and_both_flat_lines():
    layers = made_up.layers(4)
    figure = figures.accuracy(layers[::-1])
    assert {trace.name: list(trace.y) for trace in figure.data} == {
        "Knowledge probe": layers["knowledge_accuracy"].tolist(),
        "Logit lens": layers["lens_accuracy"].tolist(),
        "Model": pytest.approx([0.41] * 4),
        "Chance": pytest.approx([1 / 3] * 4),
    }
    assert figure.data[0].x == (0, 1, 2, 3)
    assert (figure.layout.yaxis.title.text, figure.layout.yaxis.tickformat) == (
        "Accuracy (%)",
        ".0%",
    )


def test_unknown_values_are_gaps_and_unknown_series_are_left_out():
    layers = pd.DataFrame({"layer": [0, 1, 2], "knowledge_accuracy": [0.3, pd.NA, np.inf]})
    (line,) = figures.accuracy(layers.assign(lens_accuracy=None)).data
    np.testing.assert_equal(line.y, (0.3, np.nan, np.nan))


def test_gap_gives_each_measure_its_own_axis():
    layers = made_up.layers(4)
    figure = figures.gap(layers)
    agr, kld = figure.data
    assert (list(agr.y), agr.yaxis) == (layers["agr"].tolist(), "y")
    assert (list(kld.y), kld.yaxis) == (layers["kld"].tolist(), "y2")
    assert "AGR" in figure.layout.yaxis.title.text
    assert "KLD (nats)" in figure.layout.yaxis2.title.text


def test_each_hook_point_has_a_line_whose_colour_does_not_depend_on_the_others():
    frames = [made_up.layers(4, "resid_mid", 0.5), made_up.layers(4, "mlp_out", 0.7)]
    figure = figures.accuracy(pd.concat(frames))
    (mid,), (mlp,) = (traces(figure, f"Knowledge probe, {p}") for p in ("resid_mid", "mlp_out"))
    assert list(mlp.y) == frames[1]["knowledge_accuracy"].tolist()
    assert mid.line.color != mlp.line.color
    other = figures.accuracy(pd.concat([frames[1], made_up.layers(4, "attn_out")]))
    assert traces(other, mlp.name)[0].line.color == mlp.line.color


def test_heads_are_a_heat_map_beside_the_lines():
    heads = made_up.heads(5, 3)
    figure = figures.accuracy(pd.concat([made_up.layers(5), heads]))
    line, heat_map = traces(figure, "Knowledge probe")
    assert (len(line.y), heat_map.x, heat_map.y) == (5, (0, 1, 2, 3, 4), (0, 1, 2))
    assert list(heat_map.z[2]) == heads.query("head == 2")["knowledge_accuracy"].tolist()
    assert [trace.type for trace in figures.gap(heads).data] == ["heatmap", "heatmap"]


def test_geometry_finds_the_users_own_directions():
    own = {"prediction_my_vector_angle": 12.0, "prediction_my_vector_cka": 0.9}
    figure = figures.geometry(made_up.layers(2).assign(**own))
    angle, cka = traces(figure, "Prediction vs my_vector")
    assert (angle.y, angle.yaxis, cka.y, cka.yaxis) == ((12, 12), "y", (0.9, 0.9), "y2")
    assert [trace.name for trace in figure.data if trace.showlegend] == [
        "Knowledge vs prediction",
        "Knowledge vs unembedding",
        "Prediction vs unembedding",
        "Prediction vs my_vector",
        "Random subspaces",
        "Split-half ceiling",
    ]


def test_geometry_bands_cover_only_the_layers_that_have_both_edges():
    layers = made_up.layers(3).assign(null_angle_low=[None, 85, 86], ceiling_cka_high=None)
    figure = figures.geometry(layers)
    angle, _ = traces(figure, "Random subspaces")
    assert (angle.x, angle.y) == ((1, 2, 2, 1), (85, 86, 89, 89))
    assert [band.yaxis for band in traces(figure, "Split-half ceiling")] == ["y"]


def test_overlay_uses_relative_depth_only_when_depths_differ():
    same = figures.overlay({"a": made_up.layers(3), "b": made_up.layers(3)}, column="kld")
    assert [trace.x for trace in same.data] == [(0, 1, 2)] * 2
    assert list(same.data[1].y) == made_up.layers(3)["kld"].tolist()
    assert "nats" in same.layout.yaxis.title.text
    mixed = figures.overlay({"a": made_up.layers(3), "b": made_up.layers(5)})
    assert [trace.x for trace in mixed.data if trace.name in ("a", "b")] == [
        (0, 0.5, 1),
        (0, 0.25, 0.5, 0.75, 1),
    ]
    assert "Relative depth" in mixed.layout.xaxis.title.text


@pytest.mark.parametrize(
    ("draw", "given", "message"),
    [
        (figures.accuracy, pd.concat([made_up.layers(2)] * 2), "several rows.*overlay"),
        (figures.accuracy, made_up.layers(2).assign(chance="low"), "'chance' must hold numbers"),
        (figures.gap, made_up.layers(2)[:0], "no rows"),
        (figures.geometry, [1], "not a list"),
        (figures.overlay, made_up.layers(2), "dict of labels"),
        (figures.overlay, {"z": made_up.heads()}, "Select one head"),
    ],
)
def test_frames_that_cannot_be_drawn_are_refused(draw, given, message):
    with pytest.raises(KappaLensError, match=message):
        draw(given)
