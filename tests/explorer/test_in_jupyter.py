"""The explorer in JupyterLab, in a real browser."""

from dataclasses import replace

import pytest
import tiny
from explorer.lab import PATIENCE, command, running_notebook
from figures.made_up import HOSTILE
from playwright.sync_api import expect

import kappa_lens as kl

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")]
expect.set_options(timeout=1000 * PATIENCE)


def test_a_user_picks_slides_and_types(model_folder, tmp_path):
    questions = [replace(q, category=f"<b>{n % 2}") for n, q in enumerate(tiny.questions(40))]
    quick = {"controls": False, "progress": False, "baselines": []}
    study = kl.run_study(kl.load_model(model_folder), questions, **quick)
    study.save(tmp_path / "study")
    opening = f"import kappa_lens as kl\nmodel = kl.load_model({str(model_folder)!r})\n"
    cells = (
        f"{opening}explorer = kl.explore(model, kl.Study.load('study'))\nexplorer",
        "explorer.edit",
    )

    with running_notebook(tmp_path, *cells) as (page, errors):
        widget = page.locator(".kl-explorer")
        tokens, edited = widget.locator(".kl-tokens"), widget.locator(".kl-side").last

        def control(name):
            return widget.get_by_label(name, exact=True)

        def settled():
            expect(widget.locator(".kl-waiting")).to_have_count(0)
            return edited.locator(".kl-next").text_content()

        settled()
        control("Category").select_option("<b>1")
        control("Question").select_option(index=2)
        id_, _, text = control("Question").locator(":checked").text_content().partition(": ")
        assert int(id_[1:]) % 2 == 1
        expect(tokens).to_contain_text(text)

        control("Colour by").select_option("knowledge")
        expect(tokens.locator(".kl-read")).to_have_count(1)
        expect(control("Read at layer")).to_have_value(str(study.probes.best_layer))

        control("Edit").select_option("kappa-portable")
        expect(control("Edit at layer")).to_have_value(
            str(study.edits["kappa-portable"].last_layer)
        )
        before = settled()
        control("Edit at layer").fill("1")
        control("α").press("End")
        expect(edited.locator(".kl-next")).not_to_have_text(before)
        expect(edited.locator(".kl-edited")).to_have_count(1)

        before = settled()
        widget.get_by_role("button", name="Switch off").click()
        expect(edited.locator(".kl-next")).not_to_have_text(before)
        widget.locator(".kl-chip").click()

        widget.get_by_text("Type a question").click()
        control("New question").press_sequentially("a b dd ")  # which are JupyterLab's shortcuts
        control("Options, one a line").fill("alone")
        widget.get_by_role("button", name="Ask").click()
        expect(widget.get_by_role("alert")).to_contain_text("at least two options")
        control("New question").fill(HOSTILE)
        control("Options, one a line").fill("<i>pear</i>\n$x$ &amp;\n")
        widget.get_by_role("button", name="Ask").click()
        expect(tokens).to_contain_text(HOSTILE)
        expect(widget.locator(".kl-key").last).to_have_text("A: <i>pear</i>B: $x$ &amp;")
        expect(widget.get_by_role("alert")).to_have_count(0)
        settled()
        assert not widget.locator("img, script, b").count()
        assert page.evaluate("window.hacked") is None

        expect(page.locator(".jp-Notebook .jp-Cell").nth(1)).to_contain_text("explorer.edit")
        page.locator(".jp-Notebook .jp-InputPrompt").nth(1).click()
        command(page, "notebook:run-cell")
        expect(page.locator(".jp-OutputArea").nth(1)).to_contain_text("edits layer 1, α = 30")

        assert errors == []
