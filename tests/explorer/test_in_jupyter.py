"""The explorer in JupyterLab, in a real browser. The tests share one server and one kernel."""

import re
from dataclasses import replace

import pytest
import tiny
from explorer.lab import PATIENCE, open_notebook
from figures.made_up import HOSTILE
from playwright.sync_api import expect

import kappa_lens as kl

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")]
expect.set_options(timeout=1000 * PATIENCE)

# The model stands still in `gate` while a file named "hold" exists, and fails while "fail" does.
CELL = """
import os, time
import kappa_lens as kl

def wait():
    while os.path.exists("hold"):
        time.sleep(0.01)

def gate(residual, hook):
    wait()
    if os.path.exists("fail"):
        raise ValueError("the hook broke")

if "model" not in globals():
    model, study = kl.load_model("model"), kl.Study.load("study")
hooks = [("blocks.0.hook_resid_post", gate)]
explorer = kl.explore(model, study, fwd_hooks=hooks)
explorer.method = "kappa"
explorer.layer, explorer.alpha = 1, 1
explorer
"""
DIMMED, CLEAR = "0.35", "1"


class View:
    """The explorer on the page."""

    def __init__(self, notebook):
        self.widget = notebook.page.locator(".kl-explorer")
        self.tokens = self.widget.locator(".kl-tokens")
        self.unedited = self.widget.locator(".kl-side").first
        self.edited = self.widget.locator(".kl-side").last
        self.status = self.widget.locator(".kl-status")
        self.alert = self.widget.get_by_role("alert")

    def control(self, name):
        return self.widget.get_by_label(name, exact=True)

    def button(self, name):
        return self.widget.get_by_role("button", name=name)

    def settled(self):
        """Wait until nothing runs and both replies are there, and return the next tokens."""
        with_replies = self.widget.locator(".kl-results:not(:has(.kl-waiting))")
        expect(with_replies.locator(".kl-status:empty")).to_have_count(1)
        return self.edited.locator(".kl-next").text_content()

    def expect_opacity(self, *, prompt, edited):
        expect(self.tokens).to_have_css("opacity", prompt)
        expect(self.unedited).to_have_css("opacity", prompt)
        expect(self.edited).to_have_css("opacity", edited)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lab")


@pytest.fixture(scope="module")
def saved_study(folder):
    questions = [replace(q, category=f"<b>{n % 2}") for n, q in enumerate(tiny.questions(40))]
    quick = {"controls": False, "progress": False, "baselines": []}
    study = kl.run_study(kl.load_model(tiny.save(folder / "model")), questions, **quick)
    study.save(folder / "study")
    return study


@pytest.fixture(scope="module")
def notebook(folder, saved_study):
    with open_notebook(folder) as notebook:
        yield notebook


@pytest.fixture
def hold(folder):
    """`hold.touch()` makes the kernel slow, and `hold.unlink()` releases it."""
    return folder / "hold"


@pytest.fixture
def view(notebook, folder):
    """A new explorer."""
    notebook.errors.clear()
    notebook.run_cell(CELL)
    view = View(notebook)
    view.settled()
    yield view
    for name in ("hold", "fail"):
        (folder / name).unlink(missing_ok=True)


def expect_the_kernels_answer(notebook, view):
    """Compare the edited reply on the page with one that is generated anew."""
    view.settled()
    reply = view.edited.locator(".kl-reply").text_content()
    notebook.execute(
        "frame = kl.trace_reply(model, study.probes, explorer.question, edit=explorer.edit, "
        f"rotation=explorer.rotation)\nassert frame['reply'].iloc[-1] == {reply!r}"
    )


def test_a_user_picks_slides_and_types(notebook, view, saved_study):
    notebook.execute("hooks.clear()")  # without hooks, moves take the fast path
    control, tokens, edited = view.control, view.tokens, view.edited
    control("Category").select_option("<b>1")
    control("Question").select_option(index=2)
    id_, _, text = control("Question").locator(":checked").text_content().partition(": ")
    assert int(id_[1:]) % 2 == 1
    expect(tokens).to_contain_text(text)
    control("Rotation").select_option(label="1")
    view.settled()
    notebook.execute(f"assert (explorer.question.id, explorer.rotation) == ({id_!r}, 1)")

    control("Colour by").select_option("knowledge")
    expect(tokens.locator(".kl-read")).to_have_count(1)
    expect(control("Read at layer")).to_have_value(str(saved_study.probes.best_layer))

    control("Edit").select_option("kappa-portable")
    last_layer = saved_study.edits["kappa-portable"].last_layer
    expect(control("Edit at layer")).to_have_value(str(last_layer))
    before = view.settled()
    control("Edit at layer").fill("1")
    control("α").press("End")
    assert view.settled() != before
    expect(edited.locator(".kl-edited")).to_have_count(1)

    before = view.settled()
    view.button("Switch off").click()
    assert view.settled() != before
    view.widget.locator(".kl-chip").click()
    assert view.settled() == before

    view.widget.get_by_text("Type a question").click()
    control("New question").fill("Which?")
    control("Options, one a line").fill("alone")
    view.button("Ask").click()
    expect(view.alert).to_contain_text("at least two options")
    control("New question").fill(HOSTILE)
    control("Options, one a line").fill("<i>pear</i>\n$x$ &amp;\n")
    view.button("Ask").click()
    expect(tokens).to_contain_text(HOSTILE)
    expect(view.widget.locator(".kl-key").last).to_have_text("A: <i>pear</i>B: $x$ &amp;")
    expect(view.alert).to_have_count(0)
    view.settled()
    assert not view.widget.locator("img, script, b").count()
    assert notebook.page.evaluate("window.hacked") is None
    notebook.execute("assert 'edits layer 1, α = 30' in repr(explorer.edit)")
    assert notebook.errors == []


def test_a_question_can_be_typed_with_the_keyboard_alone(notebook, view):
    keyboard = notebook.page.keyboard
    view.widget.get_by_text("Type a question").press("Enter")
    keyboard.press("Tab")
    keyboard.type("Name a\nfruit, madam.")
    keyboard.press("Tab")
    keyboard.type("tram\npear\noboe")
    assert view.control("Options, one a line").input_value() == "tram\npear\noboe"
    keyboard.press("Tab")
    keyboard.press("Enter")
    expect(view.tokens).to_contain_text("(C) oboe")
    notebook.execute("assert explorer.question.text == 'Name a\\nfruit, madam.'")


def test_keys_work_the_controls_and_run_no_notebook_command(notebook, view):
    commands = notebook.record_commands()
    view.control("Edit at layer").press("ArrowUp")
    view.control("α").press("ArrowDown")
    view.control("Head").press("ArrowDown")
    view.button("Switch off").press("Enter")
    assert commands() == []
    view.settled()
    notebook.execute("assert (explorer.layer, explorer.alpha) == (2, 0.7)")
    notebook.execute("assert explorer.heads == [(0, 1)]")

    view.widget.get_by_text("Type a question").click()
    for control in view.widget.locator("select:enabled, input, textarea, button, summary").all():
        for key in "mb":  # to Markdown, and a new cell
            control.press(key)
    view.widget.locator(".kl-chip").press("Enter")
    expect(view.button("Switch off")).to_be_focused()
    notebook.page.keyboard.press("Shift+Enter")
    notebook.pause()  # JupyterLab waits to see whether a key was typed into something
    assert commands() == []

    notebook.page.keyboard.press("ControlOrMeta+s")
    expect(notebook.page.locator(".lm-TabBar-tab.jp-mod-dirty")).to_have_count(0)


def test_a_drag_that_pauses_on_a_slow_kernel_ends_in_its_last_values_reply(notebook, view, hold):
    notebook.execute("seen = []\nexplorer.observe(lambda change: seen.append(change.new), 'alpha')")
    slider, mouse = view.control("α"), notebook.page.mouse
    slider.scroll_into_view_if_needed()
    box = slider.bounding_box()
    middle = box["y"] + box["height"] / 2
    hold.touch()
    mouse.move(box["x"] + 0.6 * box["width"], middle)
    mouse.down()
    for share in (0.7, 0.8, 1):
        mouse.move(box["x"] + share * box["width"], middle, steps=3)
        notebook.pause()
    mouse.up()
    expect(slider).to_have_value("15")
    hold.unlink()

    expect_the_kernels_answer(notebook, view)
    expect(slider).to_have_value("15")
    notebook.execute("assert seen[1:] == [30], seen")  # the values on the way were skipped


def test_all_that_is_changed_on_a_slow_kernel_arrives(notebook, view, hold):
    hold.touch()
    view.control("α").press("End")
    view.control("Question").press("Home")
    for _ in range(2):
        view.control("Question").press("ArrowDown")
    for method in ("kappa-portable", "kappa"):  # each starts from the study's layer and α
        view.control("Edit").select_option(method)
    view.control("Edit at layer").fill("3")
    view.control("α").press("End")
    id_ = view.control("Question").locator("option").nth(2).text_content().partition(": ")[0]
    hold.unlink()

    view.settled()
    shown = "explorer.question.id, explorer.method, explorer.layer, explorer.alpha"
    notebook.execute(f"assert ({shown}) == ({id_!r}, 'kappa', 3, 30), ({shown})")
    expect_the_kernels_answer(notebook, view)


def test_an_old_answer_is_dimmed_under_what_is_running(notebook, view, hold):
    def start_a_cell_and_slide():
        notebook.start("wait()")
        view.control("α").press("ArrowUp")

    def move_the_portable_edit():
        view.control("Edit").select_option("kappa-portable")
        view.control("Edit at layer").fill("0")

    for act, says, prompt in [
        (lambda: view.control("α").press("End"), "Running the edit", CLEAR),
        (lambda: view.control("Question").select_option(index=3), "on this question", DIMMED),
        (lambda: notebook.start("explorer.alpha = 2"), "Running the edit", CLEAR),
        (lambda: notebook.start("explorer.rotation = 1"), "on this question", DIMMED),
        (start_a_cell_and_slide, "Waiting for the kernel", CLEAR),
        (move_the_portable_edit, "Measuring the Jacobian", CLEAR),
    ]:
        hold.touch()
        act()
        expect(view.status).to_contain_text(says)
        view.expect_opacity(prompt=prompt, edited=DIMMED)
        hold.unlink()
        view.settled()
        view.expect_opacity(prompt=CLEAR, edited=CLEAR)


def test_an_error_or_an_interrupt_takes_the_answers_place(notebook, view, hold, folder):
    (folder / "fail").touch()
    view.control("α").press("ArrowUp")
    expect(view.alert).to_have_text("ValueError: the hook broke")
    expect(view.edited).to_contain_text("no answer")
    (folder / "fail").unlink()

    hold.touch()
    view.control("α").press("ArrowUp")
    expect(view.status).to_contain_text("Running the edit")
    notebook.interrupt()
    expect(view.alert).to_contain_text("interrupted")
    hold.unlink()

    view.control("α").press("ArrowUp")
    expect(view.alert).to_have_count(0)
    expect_the_kernels_answer(notebook, view)


def test_the_page_follows_python_and_says_why_an_edit_does_not_act(notebook, view):
    before = view.settled()
    notebook.execute("explorer.heads.append((1, 2))")
    expect(view.widget.locator(".kl-chip")).to_have_text(re.compile("Layer 1, head 2"))
    assert view.settled() != before

    notebook.execute(
        "explorer.method, explorer.alpha = 'kappa-portable', 3\n"
        "explorer.ask(kl.Question('Which is NOT a fruit?', ['tram', 'pear']), rotation=1)"
    )
    expect(view.edited).to_contain_text(re.compile("The edit stands back.*negated"))
    expect(view.control("Rotation")).to_have_text("1")


def test_a_request_that_was_lost_with_the_connection_is_sent_again(notebook, view):
    with notebook.connection_lost():
        view.control("α").press("End")
        expect(view.status).to_contain_text("Waiting for the kernel")
    view.settled()
    notebook.execute("assert explorer.alpha == 30")


# These come last, since the next test would have to load the model again.
@pytest.mark.exhaustive("restart")
@pytest.mark.parametrize("end", ["restart", "shut_down"])
def test_when_the_kernel_ends_the_page_says_what_to_do(notebook, view, hold, end):
    hold.touch()
    view.control("α").press("End")
    expect(view.status).to_contain_text("Running the edit")
    getattr(notebook, end)()
    expect(view.status).to_contain_text("Run the cells again")

    view.control("α").press("Home")
    notebook.pause()
    expect(view.status).to_contain_text("Run the cells again")
    view.expect_opacity(prompt=DIMMED, edited=DIMMED)
    expect(view.widget).to_have_attribute("aria-busy", "false")
