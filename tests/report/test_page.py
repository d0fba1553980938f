import html
import io
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from figures import made_up
from PIL import Image
from report.browser import check_report, new_page, print_page
from report.made_up_results import results, without

import kappa_lens as kl
from kappa_lens.report import page as pages
from kappa_lens.report.terminal import render_text
from kappa_lens.study.catalogue import captions

STORED = Path(__file__).parents[1] / "compatibility/stored"
FINDINGS = ["knew", "methods", "seeds"]
DETAIL = ["controls", "side-effects", "examples", "categories", "elsewhere", "comparisons"]
DETAIL += ["agreement", "geometry", "prompts", "sweep", "setup"]


def render_page(results, *frames):
    return pages.render_page(results, captions(), *frames)


def body(page):
    return page[page.index("<main>") : page.index("</main>")]


def words(markup):
    return " ".join(re.sub("<[^>]+>", " ", markup.replace("<wbr>", "")).split())


def sections(page):
    return re.findall('<section id="(.+?)"', body(page))


def plots(page):
    return re.findall('id="plot-(.+?)"', body(page))


@pytest.fixture(scope="module")
def page():
    return render_page(results(), made_up.coordinates())


def test_the_page_opens_with_the_finding_and_keeps_its_order(page):
    assert words(body(page)).startswith(results()["verdict"]["summary"])
    opening = re.findall('id="(plot-accuracy|use|warnings)"', body(page).split("<nav")[0])
    assert opening == ["plot-accuracy", "use", "warnings"]
    assert sections(page) == re.findall('<li><a href="#(.+?)"', body(page)) == FINDINGS + DETAIL
    assert re.findall(r'<section id="(.+?)">\s*<details>', body(page)) == DETAIL
    assert len(set(plots(page))) == 9
    assert page.count("* plotly.js v") == 1


@pytest.mark.parametrize(
    "expected",
    [
        "Does KAPPA close it? Partly It closes 93%",
        "layers 18–20, α 5, β 2 82.0% +41.0 [+35.0, +46.0] 90.0% 0.31",
        "my-method, is +32.0 points [+21.0, +43.0]",
        "give the answer away. 37.0%",
        "kappa 0.18 93.0% 0.012",
        "a hammer before a pear right answer after my-method",
        "fruit 30 62.5% 62.5% 62.5%",
        "30.0 The model can already say it",
        "my-method 50.0% ± 2.1 48.0% to 52.0% 17–21",
        "140 train, 40 validation, 60 test",
    ],
)
def test_the_page_states_the_results(page, expected):
    assert expected in words(body(page))


def test_a_large_test_set_is_sampled_alike_in_both_stages_and_the_page_says_so(page):
    large = render_page(results() | {"folds": 5}, made_up.coordinates(1600))
    prompts = Counter(re.findall(r"Question q\d+, rotation \d", large))
    assert (len(prompts), set(prompts.values())) == (1500, {2})
    assert "of the first fold (a random 1,500 of them)" in body(large)
    assert "a test prompt, placed" in body(page)


def test_sections_without_data_are_left_out():
    page = render_page(dict.fromkeys(results()) | {"controls": {"other": 0.5}}, None)
    assert sections(page) == ["setup"]
    assert "None" not in body(page)
    assert "plotly.js v" not in page


def test_unknown_numbers_and_a_declined_edit():
    given = results()
    unknown = dict.fromkeys(given["methods"][0]) | {"accuracy": float("nan")}
    given["methods"] = [unknown | {"name": "base"}, unknown | {"name": "kappa", "settings": {}}]
    given["layers"] = [row | {"mean_angle": None, "cka": None} for row in given["layers"]]
    given["sweep"] = [row for row in given["sweep"] if row["chosen"] is True]
    page = render_page(given, None)
    assert plots(page) == ["accuracy", "label_curve", "gap", "layer_sweep"]
    assert "base the unedited model - - - kappa no setting clearly helped" in words(body(page))
    assert not re.search(r"\b(None|nan)\b", body(page))


@pytest.mark.slow
def test_the_report_works_offline_in_a_browser_and_hostile_text_stays_text(tmp_path):
    text, name = f"=cmd {made_up.HOSTILE} <!-- {'w' * 200}", '<a href="x">{{7*7}}</a></script>'
    given = results(text, name)
    given["layers"] = [row | {f"knowledge_{name}_angle": 50} for row in given["layers"]]
    path = tmp_path / "report.html"
    path.write_text(render_page(given, made_up.coordinates().assign(id=text)), encoding="utf-8")
    shown = check_report(path)
    assert shown.count(text) == 5
    assert f"Knowledge vs {name}" in shown


@pytest.mark.slow
def test_the_browser_check_notices_a_broken_page(tmp_path):
    path = tmp_path / "report.html"
    path.write_text('<img src="missing.png"><script>undefinedFunction()</script>')
    with pytest.raises(AssertionError, match=r"request for .*missing\.png") as error:
        check_report(path)
    assert "script error" in str(error.value)


def test_the_notebook_summary_is_inert():
    summary = pages.render_summary(results(made_up.HOSTILE, made_up.HOSTILE), captions())
    assert not re.search("<(script|style|img)|background", summary)
    assert "kappa 82.0% +41.0 [+35.0, +46.0] 90.0% 0.31" in words(summary)
    assert "Warning. Two splits share the question &lt;/script&gt;" in words(summary)


def test_the_terminal_table_fits_80_columns():
    given = results(name="\x1b[2J" + "long" * 30)
    given["methods"][-2] |= {"gain": -1, "gain_low": -1, "gain_high": -1, "agr": 1, "kld": 999.0}
    table = render_text(given, captions())
    assert max(map(len, table.splitlines())) <= 80
    assert "\x1b" not in table
    assert " ".join(table.split()).startswith(given["verdict"]["summary"])
    assert "kappa 82.0% +41.0 [+35.0, +46.0] 90.0% 0.31" in " ".join(table.split())


def test_printing_a_study_shows_the_verdicts_the_main_methods_and_the_edit_to_use():
    given = without("kappa-portable")
    given["lead"]["baseline"] = "recalibration"
    text = render_text(given, captions())
    _, verdicts, table, *_ = text.split("\n\n")
    assert verdicts.splitlines()[2].split() == ["Does", "KAPPA", "close", "it?", "partly"]
    names = [line.split()[0] for line in table.splitlines()[1:-1]]
    assert names == ["base", "knowledge_probe", "kappa", "recalibration", "my-method"]
    assert table.splitlines()[-1].split() == ["kappa-portable", "no", "edit"]
    assert "KAPPA is study.edit, and its file is kappa.safetensors." in text


def test_the_page_never_leaves_open_which_edit_it_means(page):
    assert not re.search(r"\b[Tt]he edit\b", words(body(page)))


def test_where_no_edit_was_made_none_is_described():
    page = render_page(without("kappa", "kappa-portable"), made_up.coordinates())
    shown = words(body(page))
    assert "There is no edit to use. KAPPA made no edit, so kappa.safetensors is empty." in shown
    assert "after" not in plots(page)
    assert "elsewhere" not in sections(page)
    for phrase in ("load_edit", "study.edit", "best baseline", "minus cloze", "random edit"):
        assert phrase not in shown
    assert not re.search(r'"name": "Chosen|(Before|After) the edit|<tr class="chosen"', page)
    # Each has one row, which says so.
    assert len(re.findall(r'scope="row">kappa(-portable)? ?<', body(page))) == 2


def test_an_empty_edit_has_no_column_beside_one_that_was_made():
    page = render_page(without("kappa-portable"), None)
    section = body(page).split('<section id="elsewhere">')[1].split("</section>")[0]
    assert re.findall(r'scope="col">(kappa\S*) ', section) == ["kappa"] * 3


def test_an_unclear_gap_is_not_split(page):
    given = results()
    given["verdict"]["answers"][0]["answer"] = "unclear"
    assert 'class="split"' in body(page)
    assert 'class="split"' not in body(render_page(given, None))


def test_with_folds_the_first_folds_numbers_say_whose_they_are():
    given = results() | {"folds": 3}
    kappa = given["methods"][2]
    kappa["fold_settings"] = [kappa["settings"], {}, kappa["settings"]]
    page = body(render_page(given, made_up.coordinates()))
    assert "folds 1, 3: layers 18–20, α 5, β 2 fold 2: no edit" in words(page)
    assert "It comes from the first of 3 folds" in words(page)
    for name in ("knew", "side-effects", "elsewhere", "prompts"):
        assert "first fold" in page.split(f'<section id="{name}">')[1].split("</section>")[0]


@pytest.mark.parametrize("release", sorted(folder.name for folder in STORED.iterdir()))
def test_a_stored_study_names_the_edit_that_it_hands_over(release):
    study = kl.Study.load(STORED / release / "study.safetensors")
    for shown in (str(study), words(study._repr_html_())):
        assert ("There is no edit to use" in " ".join(shown.split())) == (not study.edit.layers)


@pytest.mark.parametrize("name", ["kappa", "kappa-portable"])
def test_the_pages_lines_apply_the_edit_to_use(name, model, study, portable, tmp_path, monkeypatch):
    edits = {"kappa": study.edits["kappa-3"], "kappa-portable": portable}
    if name == "kappa":
        edits["kappa-portable"] = replace(portable, alpha=0)
    rows = [row for row in study.results["methods"] if row["name"] in edits]
    methods = [row | {"settings": edits[row["name"]].settings} for row in rows]
    changes = {"methods": methods, "model": "it's </pre>", "layers": [], "sweep": []}
    changed = replace(study, edits=edits, results=study.results | changes)
    changed.write_report(tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    code = html.unescape(re.search("<pre>(.+?)</pre>", body(page), re.DOTALL)[1])

    loaded, load_edit = [], kl.load_edit
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(kl, "load_model", {"it's </pre>": model}.get)
    monkeypatch.setattr(kl, "load_edit", lambda path: loaded.append(load_edit(path)) or loaded[0])
    exec(code, {"prompt": study.results["prompt"]})
    assert changed.edit is edits[name]
    assert loaded[0].settings == changed.edit.settings


CODE = "What is printed?\nfor n in range(2):\n    print(n)"
_LEFT_AND_TOP_OF = """(element, word) => {
    const range = new Range(), text = element.firstChild, start = text.data.indexOf(word);
    range.setStart(text, start);
    range.setEnd(text, start + 1);
    return [range.getBoundingClientRect().left, range.getBoundingClientRect().top];
}"""
_FIGURE_IS_LIGHT = "document.querySelector('.plot').layout.template.layout.paper_bgcolor == 'white'"


def lightness(image):
    return np.asarray(image.convert("L")).mean() / 255


@pytest.mark.slow
def test_a_dark_screen_gets_a_dark_page_and_paper_gets_all_of_it_in_light(tmp_path):
    given = results(CODE)
    given["examples"][0]["options"] = [CODE, "0 1"]
    for row in given["categories"]:
        row["accuracy"] |= {f"a_method_of_my_own_{n}": 0.5 for n in range(12)} | {"w" * 90: 0.5}
    path = tmp_path / "report.html"
    path.write_text(render_page(given, None), encoding="utf-8")

    with new_page(color_scheme="dark") as page:

        def screen():
            parts = (page.locator(part) for part in ("#plot-accuracy", "#use", "h1"))
            return [lightness(Image.open(io.BytesIO(part.screenshot()))) for part in parts]

        page.goto(path.as_uri())
        assert max(screen()) < 0.35
        sheets = [sheet.render(scale=0.2).to_pil() for sheet in print_page(page)]
        assert min(map(lightness, sheets)) > 0.85
        assert max(screen()) < 0.35
        assert page.locator("details[open]").count() == 0
        page.emulate_media(color_scheme="light")
        page.wait_for_function(_FIGURE_IS_LIGHT)
        assert min(screen()) > 0.7

        page.locator("#examples summary").click()
        texts = page.locator("#examples .card").first.get_by_text("for n in range(2)").all()
        assert len(texts) == 2  # the question, and an option
        for text in texts:
            loop, inside = (text.evaluate(_LEFT_AND_TOP_OF, word) for word in ("for", "print("))
            assert inside[0] > loop[0] + 10
            assert inside[1] > loop[1]
