import pandas as pd
import plotly.io
import pytest
from figures import made_up

from kappa_lens import KappaLensError, figures

DOUBT = pd.DataFrame({"doubt": [0.1, 0.9], "uncertainty": [0.4, 0.3], "correct": [1, 0]})
# Each figure with a frame, a column that it needs, and the frame's source.
CASES = {
    "accuracy": (made_up.layers(3), "knowledge_accuracy", "measure_gap"),
    "gap": (made_up.layers(3), "kld", "measure_gap"),
    "geometry": (made_up.layers(3), "cka", "measure_geometry"),
    "coordinates": (made_up.coordinates(6), "prediction", "coordinates"),
    "strength_sweep": (made_up.sweep(), "accuracy", "sweep"),
    "layer_sweep": (made_up.sweep(), "accuracy", "sweep"),
    "attribution": (made_up.attribution(3), "gap", "attribute_gap"),
    "ablation": (made_up.ablation(), "gap", "ablate"),
    "patching": (made_up.patching(), "model", "patch_rotations"),
    "interchange": (made_up.interchange(), "model", "interchange"),
    "trace": (made_up.question(3), "probability", "trace_question"),
    "doubt": (DOUBT, "doubt", "measure_doubt"),
    "label_curve": (made_up.label_curve(), "accuracy", "label_curve"),
    "comparison": (made_up.comparison(), "difference", "compare"),
    "methods": (made_up.methods(), "gain", "methods"),
}
TEXT = "<b>$x$</b> %{y}"
ESCAPED = "&lt;b&gt;&#36;x&#36;&lt;/b&gt; %&#123;y}"


@pytest.mark.parametrize("name", CASES)
def test_a_missing_column_is_named_with_the_frames_source(name):
    frame, column, source = CASES[name]
    with pytest.raises(KappaLensError, match=f"'{column}'.*{source}"):
        getattr(figures, name)(frame.drop(columns=column))


@pytest.mark.parametrize("name", CASES)
def test_unknown_values_are_drawn_without_changing_the_frame_or_plotly(name):
    frame, column, _ = CASES[name]
    frame = frame.assign(**{column: None})
    before, template = frame.copy(), plotly.io.templates.default
    figure = getattr(figures, name)(frame)
    pd.testing.assert_frame_equal(frame, before)
    assert plotly.io.templates.default == template
    assert "nan" not in figure.to_json().lower()


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("overlay", {TEXT: made_up.layers(2)}),
        ("gap", pd.concat([made_up.layers(2), made_up.layers(2, TEXT)])),
        ("geometry", made_up.layers(2).assign(**{f"knowledge_{TEXT}_angle": 1})),
        ("coordinates", made_up.coordinates(2).assign(id=TEXT)),
        ("trace", made_up.question(2).assign(text=TEXT)),
        ("ablation", made_up.ablation(heads=[None], component=TEXT)),
        ("patching", made_up.patching().replace("last", TEXT)),
        ("interchange", made_up.interchange().replace("jacobian", TEXT)),
        ("label_curve", made_up.label_curve().replace("untrained", TEXT)),
        ("accuracy", made_up.by_category(1).assign(category=TEXT)),
        ("comparison", made_up.comparison([TEXT]).assign(reference=TEXT)),
        ("comparison", made_up.comparison([TEXT, *range(6)])),
        ("methods", made_up.methods().assign(name=TEXT)),
    ],
)
def test_users_text_is_not_markup(name, given):
    drawn = str(getattr(figures, name)(given).to_dict())
    assert ESCAPED in drawn
    assert "<b>" not in drawn
