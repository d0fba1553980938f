import re
from collections import Counter

import pytest
from figures import made_up
from report.browser import check_report
from report.made_up_results import results

from kappa_lens.report import page as pages
from kappa_lens.report.page import render_summary
from kappa_lens.report.terminal import render_table
from kappa_lens.study.catalogue import captions

FINDINGS = ["gap", "knew", "methods", "seeds"]
DETAIL = ["controls", "side-effects", "examples", "categories", "comparisons", "agreement"]
DETAIL += ["geometry", "prompts", "sweep", "setup"]


def render_page(results, *frames):
    return pages.render_page(results, captions(), *frames)


def body(page):
    return page[page.index("<main>") : page.index("</main>")]


def words(markup):
    return " ".join(re.sub("<[^>]+>", " ", markup).split())


def sections(page):
    return re.findall('<section id="(.+?)"', body(page))


def plots(page):
    return re.findall('id="plot-(.+?)"', body(page))


@pytest.fixture(scope="module")
def page():
    return render_page(results(), made_up.coordinates())


def test_the_page_opens_with_the_finding_and_keeps_its_order(page):
    assert words(body(page)).startswith(results()["verdict"]["summary"])
    assert sections(page) == re.findall('<a href="#(.+?)"', body(page)) == FINDINGS + DETAIL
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
    assert "<script" not in page


def test_unknown_numbers_and_a_declined_edit():
    given = results()
    unknown = dict.fromkeys(given["methods"][0]) | {"accuracy": float("nan")}
    given["methods"] = [unknown | {"name": "base"}, unknown | {"name": "kappa", "settings": {}}]
    given["layers"] = [row | {"mean_angle": None, "cka": None} for row in given["layers"]]
    given["sweep"] = [row for row in given["sweep"] if row["chosen"] is True]
    page = render_page(given, None)
    assert plots(page) == ["accuracy", "label_curve", "gap", "layer_sweep"]
    assert "kappa validation chose not to edit - -" in words(body(page))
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
    summary = render_summary(results(made_up.HOSTILE, made_up.HOSTILE))
    assert not re.search("<(script|style|img)|background", summary)
    assert "kappa 82.0% +41.0 [+35.0, +46.0] 90.0% 0.31" in words(summary)
    assert "Warning. Two splits share the question &lt;/script&gt;" in words(summary)


def test_the_terminal_table_fits_80_columns():
    given = results(name="\x1b[2J" + "long" * 30)
    given["methods"][-1] |= {"gain": -1, "gain_low": -1, "gain_high": -1, "agr": 1, "kld": 999.0}
    table = render_table(given)
    assert max(map(len, table.splitlines())) <= 80
    assert "\x1b" not in table
    assert " ".join(table.split()).startswith(given["verdict"]["summary"])
    assert "dola 38.0% -3.0 [-9.0, +2.0] 45.0% 0.31" in " ".join(table.split())
