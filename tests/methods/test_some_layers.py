"""`collect(layers=)` keeps some layers, and everything after it calls them by their own numbers."""

from dataclasses import replace

import pandas as pd
import pytest
import tiny
import torch
from torch.testing import assert_close

import kappa_lens as kl

pytestmark = pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")
QUESTIONS = tiny.questions(12)
# Layer 1 stands at place 0 and layer 3 at place 1, so a mix-up of the two reads other numbers.
LAYERS = [1, 3]


def collect(model, **settings):
    return kl.collect(model, QUESTIONS, progress=False, **settings)


def fitted(rows):
    """Probes that are best at layer 1, and whose every layer has a temperature of its own."""
    probes = tiny.best_at(kl.fit_probes(rows, progress=False), 1)
    table = probes.to_frame()
    return replace(probes, validation=table.assign(knowledge_temperature=0.01 + table["layer"]))


@pytest.fixture(scope="module")
def whole(model):
    return collect(model, options=True)


@pytest.fixture(scope="module")
def some(model):
    return collect(model, options=True, layers=[3, 1, 3])


@pytest.fixture(scope="module")
def whole_probes(whole):
    return fitted(whole)


@pytest.fixture(scope="module")
def some_probes(some):
    return fitted(some)


def assert_same_rows(found, of_all_layers, layers=LAYERS):
    expected = of_all_layers[of_all_layers["layer"].isin(layers)].reset_index(drop=True)
    pd.testing.assert_frame_equal(found, expected, atol=0.01, rtol=0.01)


def test_only_those_layers_are_kept_with_the_values_of_a_whole_collection(some, whole):
    assert (some.layers, some.split("test").layers, whole.layers) == (LAYERS, LAYERS, [0, 1, 2, 3])
    assert some.residuals.untyped_storage().nbytes() * 2 == whole.residuals.nbytes
    assert torch.equal(some.option_logits, whole.option_logits)
    assert_close(some.lens_logits, whole.lens_logits[:, LAYERS])
    for layer in LAYERS:
        assert torch.equal(some.layer(layer), whole.layer(layer))
        assert torch.equal(some.option_layer(layer), whole.option_layer(layer))


def test_the_cache_gives_each_choice_of_layers_its_own_values(model, whole, cache_folder, runs):
    for layers in ([1, 3], [0, 2], None, [1, 3]):
        runs.clear()
        found = collect(model, options=True, layers=layers, memory=0)
        assert_close(found.residuals, whole.residuals[:, found.layers])
        assert_close(found.option_layer(found.layers[1]), whole.option_layer(found.layers[1]))
    assert not runs


@pytest.mark.parametrize("layers", [[], [4], [-1], [1.5], "1", [False, True]])
def test_layers_that_the_model_lacks_are_refused(model, layers):
    with pytest.raises(kl.KappaLensError, match="whole numbers from 0 to 3"):
        collect(model, layers=layers)


@pytest.mark.parametrize("measure", [kl.measure_gap, kl.measure_geometry])
def test_a_measure_has_the_layers_that_both_probes_and_activations_have(
    measure, some, whole, some_probes, whole_probes
):
    expected = measure(whole_probes, whole)
    for probes, rows in ((some_probes, some), (whole_probes, some), (some_probes, whole)):
        assert_same_rows(measure(probes, rows), expected)


@pytest.mark.slow
def test_geometry_takes_directions_for_all_layers_or_the_measured_ones(
    some, whole, some_probes, whole_probes
):
    generator = torch.Generator().manual_seed(0)
    directions = torch.randn(tiny.DEPTH, 4, tiny.WIDTH, generator=generator)

    def measured(probes, rows, given):
        frame = kl.measure_geometry(probes, rows, against=given, jacobian=given.mT, bands=True)
        return frame.filter(regex="^(?!null)")  # each layer draws its random subspaces in turn

    expected = measured(whole_probes, whole, directions)
    assert_same_rows(measured(some_probes, some, directions), expected)
    assert_same_rows(measured(some_probes, whole, directions[LAYERS]), expected)


@pytest.mark.parametrize(("hook_point", "mlp"), [("z", False), ("resid_post", True)])
def test_saved_probes_keep_their_layers(model, hook_point, mlp, tmp_path):
    rows = collect(model, hook_point=hook_point, layers=LAYERS)
    probes = kl.fit_probes(rows, mlp=mlp, progress=False)
    probes.save(tmp_path / "probes")
    loaded = kl.Probes.load(tmp_path / "probes")
    assert loaded.layers == loaded.to_frame()["layer"].unique().tolist() == LAYERS
    assert torch.equal(loaded.prediction[1].weight, probes.prediction.weight[0])
    pd.testing.assert_frame_equal(kl.measure_gap(loaded, rows), kl.measure_gap(probes, rows))


@pytest.mark.slow
def test_a_saved_study_keeps_the_layers_of_its_parts(study, some, some_probes, tmp_path):
    replace(study, activations=some, probes=some_probes).save(tmp_path / "study")
    loaded = kl.Study.load(tmp_path / "study")
    assert loaded.activations.layers == loaded.probes.layers == LAYERS
    assert torch.equal(loaded.activations.layer(1), some.layer(1))


def test_the_edit_is_that_of_the_whole_probes(some, some_probes, whole_probes):
    found, expected = (kl.fit_kappa(probes, layers=3) for probes in (some_probes, whole_probes))
    assert found.settings == expected.settings
    assert (found.layers, found.reads) == ([3], [1])
    changes = [edit.change(some.layer(3), read_from=some.layer(1)) for edit in (found, expected)]
    assert_close(*changes, atol=0.01, rtol=0.01)


BY_LAYER = {
    "trace_question": lambda *given: kl.trace_question(*given, QUESTIONS[0], options=True),
    "trace_tokens": lambda *given: kl.trace_tokens(*given, QUESTIONS[0]).drop(columns="option"),
    "interchange": lambda *given: kl.interchange(*given, QUESTIONS, progress=False),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BY_LAYER)
def test_an_analysis_by_layer_has_the_probes_layers(name, model, some_probes, whole_probes):
    found, expected = (BY_LAYER[name](model, probes) for probes in (some_probes, whole_probes))
    if name == "trace_tokens":  # the option probe's best layer may be one that was left out
        found, expected = (frame.drop(columns="is_best_layer") for frame in (found, expected))
    assert_same_rows(found, expected)


@pytest.mark.slow
@pytest.mark.parametrize("analysis", [kl.attribute_gap, kl.evaluate])
def test_an_analysis_at_the_best_layer_reads_that_layer(analysis, model, some_probes, whole_probes):
    found, expected = (
        analysis(model, probes, QUESTIONS, progress=False) for probes in (some_probes, whole_probes)
    )
    pd.testing.assert_frame_equal(found, expected, atol=0.01, rtol=0.01)


def test_a_layer_that_was_not_collected_is_refused(model, some, whole, some_probes, whole_probes):
    calls = [
        lambda: some.layer(0),
        lambda: some.layer(-1),
        lambda: some.option_layer(0),
        lambda: some_probes.knowledge[0],
        lambda: some_probes.read_options(whole, 0),
        lambda: whole_probes.read_options(some, 0),
        lambda: kl.fit_kappa(some_probes, layers=[0, 1]),
        lambda: kl.attribute_gap(model, some_probes, QUESTIONS, layer=0),
        lambda: kl.interchange(model, some_probes, QUESTIONS, layers=[0]),
        lambda: kl.measure_doubt(tiny.best_at(whole_probes, 0), some),
    ]
    for call in calls:
        with pytest.raises(kl.KappaLensError, match=r"only layers \[1, 3\].*collect\(layers=\)"):
            call()
    with pytest.raises(kl.KappaLensError, match=r"pass layers=probes\.layers"):
        kl.measure_gap(some_probes, collect(model, layers=[0, 2]))


def test_own_tensors_are_numbered_by_layers_or_else_taken_for_a_whole_model(some, some_probes):
    def own(**settings):
        given = some.residuals, some.answers, some.option_logits
        return kl.Activations.from_tensors(*given, splits=some.splits, **settings)

    found, expected = (kl.measure_gap(some_probes, rows) for rows in (own(layers=LAYERS), some))
    pd.testing.assert_frame_equal(found, expected[found.columns])
    with pytest.raises(kl.KappaLensError, match=r"shape \[4, 32\].*shape \[2, 32\]"):
        kl.measure_gap(some_probes, own())
    for layers in ([3, 1], [1, 2, 3], [1, 1]):
        with pytest.raises(kl.KappaLensError, match="a rising number for each"):
            own(layers=layers)


def test_a_cache_needs_only_the_layers_that_are_named(model, some):
    names = [f"blocks.{layer}.hook_resid_post" for layer in LAYERS]
    _, cache = model.run_with_cache(torch.tensor(some.tokens[:1]), names_filter=names)
    rows = kl.Activations.from_cache(cache, [0], [0], layers=LAYERS, splits=["test"])
    assert rows.layers == LAYERS
    assert_close(rows.layer(1), some.layer(1)[:1], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("measure", "column"), [(kl.measure_gap, "agr"), (kl.measure_geometry, "cka")]
)
def test_an_overlay_places_some_layers_by_the_models_depth(
    measure, column, model, whole, whole_probes
):
    frame = measure(whole_probes, collect(model, layers=[1, 2]))

    def places(other, own=frame):
        return list(kl.figures.overlay({"some": own, "other": other}, column=column).data[0].x)

    assert places(measure(whole_probes, whole)) == [1, 2]
    deeper = pd.DataFrame({"layer": range(8), column: 0.5})
    assert places(deeper) == places(deeper, [frame, frame]) == pytest.approx([1 / 3, 2 / 3])


@pytest.mark.parametrize(
    ("layers", "best", "edited"),
    [(None, 0, 2), (None, 3, 3), ([0, 1], 0, 1), ([1, 3], 1, 1), ([3], 3, 3)],
)
def test_an_untuned_edit_reads_at_the_best_layer_and_writes_late(model, layers, best, edited):
    probes = tiny.best_at(kl.fit_probes(collect(model, layers=layers), progress=False), best)
    kappa = kl.fit_kappa(probes)
    assert (kappa.readers[0].layer, kappa.layers) == (best, [edited])


def test_an_untuned_edit_follows_the_papers_rule_in_its_recipe(model):
    probes = kl.fit_probes(collect(model, layers=LAYERS), recipe="paper", progress=False)
    table = probes.to_frame().assign(knowledge_accuracy=[0.9, 0.8], prediction_accuracy=[0.5, 0.9])
    assert kl.fit_kappa(replace(probes, validation=table)).layers == [3]
