"""Hold the explorer's state, and update the page when it changes."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import traitlets
from anywidget import AnyWidget
from jaxtyping import Int
from torch import Tensor

from kappa_lens.analysis.closeup import Closeup
from kappa_lens.data.prompts import Prompt
from kappa_lens.data.questions import Question
from kappa_lens.edits.kappa import Kappa, no_edit
from kappa_lens.edits.portable import PortableKappa
from kappa_lens.engine import Head, head_ablation_hooks
from kappa_lens.explorer import views
from kappa_lens.explorer.errors import showing_errors
from kappa_lens.explorer.live_engine import LiveEngine
from kappa_lens.explorer.observed_list import ObservedListTrait
from kappa_lens.explorer.question_list import list_prompts
from kappa_lens.explorer.refitting import Refitter
from kappa_lens.probing.activations import hook_name
from kappa_lens.study.result import Study
from kappa_lens.utils.adapters import Hook
from kappa_lens.utils.errors import KappaLensError, require_choice, require_kind, warn

_SETTINGS = ("method", "layer", "alpha", "heads")


def explore(model: Any, study: Study, *, fwd_hooks: Sequence[Hook] = ()) -> "Explorer":
    """Open a live view of one question at a time, for JupyterLab, VS Code and Colab.

    `fwd_hooks` apply to the unedited and the edited side alike, as do the hooks on the model.
    """
    require_kind(study, Study, "kl.run_study(model, questions)")
    return Explorer(model, study, fwd_hooks)


def _read(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def _checked_heads(explorer: "Explorer", given: list[Any]) -> list[Head]:
    known = list(product(explorer._about["attention"], range(explorer._about["heads"])))
    pairs = [tuple(pair) if isinstance(pair, list | tuple) else pair for pair in given]
    if not all(pair in known for pair in pairs):
        raise KappaLensError(
            f"heads is {given}; list (layer, head) pairs, from {known[0]} to {known[-1]}."
        )
    return [(int(layer), int(head)) for layer, head in pairs]


class Explorer(AnyWidget):
    """The widget that `explore` returns. Its attributes and its controls follow each other.

    Attributes:
        method: "kappa-portable" or "kappa". Setting it goes back to the study's layer and α.
        layer: The first of KAPPA's layers. At the last layer the portable edit chooses among the
            labels, and at any other it writes along the Jacobian.
        alpha: The edit's strength. With 0 there is no edit.
        heads: The (layer, head) pairs that write nothing at the last token, on the edited side.
            The list may be changed in place.
    """

    _esm = _read("kernel.js") + _read("page.js")
    _css = _read("page.css")

    method = traitlets.Unicode().tag(sync=True)
    layer = traitlets.CInt().tag(sync=True)
    alpha = traitlets.CFloat().tag(sync=True)
    heads: Any = ObservedListTrait(_checked_heads).tag(sync=True)
    # From here to the page.
    _about: Any = traitlets.Dict().tag(sync=True)
    _row = traitlets.Int(None, allow_none=True).tag(sync=True)  # None for a typed question
    _prompt: Any = traitlets.Dict().tag(sync=True)
    _edited: Any = traitlets.Dict().tag(sync=True)  # empty where the edit failed
    _replies: Any = traitlets.Dict().tag(sync=True)  # by stage; None where one failed
    _problem = traitlets.Unicode().tag(sync=True)  # why the edit or a reply failed
    _question_problem = traitlets.Unicode().tag(sync=True)  # why a question was not shown
    _task = traitlets.Unicode().tag(sync=True)  # what is running: a key of TASKS in kernel.js
    _answered = traitlets.Unicode().tag(sync=True)  # the id of the page's last request

    def __init__(self, model: Any, study: Study, fwd_hooks: Sequence[Hook]) -> None:
        self._model = model
        self._study = study
        self._prompts = study.activations.split("test").prompts
        self._live = LiveEngine(model, study, fwd_hooks)

        shape = self._live.engine.model
        settings = {name: refitter.setting for name, refitter in self._live.refitters.items()}
        entries = list_prompts(study, self._prompts, list(settings))
        about = {
            "prompts": entries,
            "settings": settings,
            "depth": shape.n_layers,
            "heads": shape.n_heads,
            "attention": [n for n in range(shape.n_layers) if hook_name("z", n) in shape.points],
        }
        method = max(settings, key=lambda name: bool(study.edits[name].layers))
        layer, alpha = settings[method]
        super().__init__(_about=about, method=method, layer=layer, alpha=alpha)
        self._is_changing_several = False

        fixed = (n for n, entry in enumerate(entries) if entry["outcomes"].get(method) == "fixed")
        first = self._prompts[next(fixed, 0)]
        self._show(first.question, first.rotation)
        self.observe(self._on_setting, list(_SETTINGS))
        self.on_msg(self._on_request)

    def __repr__(self) -> str:
        return f"<Explorer: {self.method} at layer {self.layer}, α = {self.alpha:g}>"

    @property
    def question(self) -> Question:
        """The question that is shown."""
        return self._closeup.prompt.question

    @property
    def rotation(self) -> int:
        """Which order of the question's options is shown. Set it to show another."""
        return self._closeup.prompt.rotation

    @rotation.setter
    def rotation(self, rotation: int) -> None:
        self.ask(self.question, rotation)

    @property
    def prompt(self) -> Prompt:
        """The prompt that is shown, with its `text`, its options' `order` and `option_ids`."""
        shown = self._closeup.prompt
        return replace(shown, order=list(shown.order))  # a copy, since a list can be changed

    @property
    def tokens(self) -> Int[Tensor, "1 position"]:
        """The shown prompt's token ids, ready for the model."""
        return torch.tensor([self._closeup.prompt.tokens], device=self._live.engine.model.device)

    def ask(self, question: Question, rotation: int = 0) -> None:
        """Show any question. It needs no answer."""
        with self._running("question"):
            self._live.renew()
            self._show(question, rotation)

    @property
    def edit(self) -> Kappa | PortableKappa:
        """The edit as it is set now, to apply, evaluate or save."""
        if self.heads:
            warn("An edit cannot switch off heads; explorer.hooks() has them too.")
        return self._exported_edit()

    def hooks(self) -> list[Hook]:
        """Return the edit's hooks, and those that switch off `heads` at the prompt's last token."""
        edit_hooks = self._exported_edit().hooks(self._model)
        return head_ablation_hooks(self.heads, self._model) + edit_hooks

    def to_frames(self) -> dict[str, pd.DataFrame]:
        """Return what is shown, by the figure that draws it: tokens, trace and reply."""
        self._follow_the_model()
        closeup, edit = self._closeup, self._previewed_edit()
        before, after = closeup.prompt_pass.unedited, closeup.last_token(edit, self.heads)
        if self._problem:  # the replay above worked, so the error on the page is old
            self._replay()
        self._write_replies()
        traces = closeup.trace("before", before), closeup.trace("after", after, edit.layers)
        reply = pd.concat(
            [closeup.next_tokens("before", before), closeup.next_tokens("after", after)]
        )
        return {
            "tokens": closeup.tokens(),
            "trace": pd.concat(traces, ignore_index=True),
            "reply": reply.assign(reply=reply["stage"].map(self._replies)).reset_index(drop=True),
        }

    @traitlets.validate("method")
    def _checked_method(self, proposal: Any) -> str:
        require_choice("method", proposal["value"], self._live.refitters)
        return proposal["value"]

    @traitlets.validate("layer")
    def _checked_layer(self, proposal: Any) -> int:
        layer, depth = proposal["value"], self._about["depth"]
        if layer not in range(depth):
            raise KappaLensError(f"layer is {layer}; use 0 to {depth - 1}.")
        return layer

    @traitlets.validate("alpha")
    def _checked_alpha(self, proposal: Any) -> float:
        if not math.isfinite(proposal["value"]):
            raise KappaLensError(f"alpha is {proposal['value']}; give a finite number.")
        return proposal["value"]

    @property
    def _refitter(self) -> Refitter:
        return self._live.refitters[self.method]

    def _previewed_edit(self) -> Kappa | PortableKappa:
        return self._refitter.preview(self.layer, self.alpha)

    def _exported_edit(self) -> Kappa | PortableKappa:
        self._follow_the_model()
        return self._refitter.export(self.layer, self.alpha)

    def _follow_the_model(self) -> bool:
        """Show the question again if the model has changed, and say whether it has."""
        self._live.renew()
        if self._closeup.engine is self._live.engine:
            return False
        self._show(self.question, self.rotation)
        return True

    def _show(self, question: Question, rotation: int) -> None:
        with self._running("question"):
            closeup = Closeup.of(self._live.engine, self._study.probes, question, rotation)
            view = views.prompt_view(closeup)
            # The page gets the prompt and its edited answer together.
            with self._running(self._jacobian_or("question")), self.hold_sync():
                self._closeup = closeup
                self._prompt = view
                self._row = self._row_of(question, rotation)
                self._replies = {}
                self._question_problem = ""
                self._replay()

    def _row_of(self, question: Question, rotation: int) -> int | None:
        for row, prompt in enumerate(self._prompts):
            if prompt.question == question and prompt.rotation == rotation:
                return row
        return None

    def _replay(self) -> None:
        _, study_alpha = self._refitter.setting
        self._forget_edited_reply()
        with self._running(self._jacobian_or("edit")), self._showing_failed_edit():
            view = views.edited_view(self._closeup, self._previewed_edit(), self.heads, study_alpha)
            with self.hold_sync():
                self._edited, self._problem = view, ""

    def _jacobian_or(self, task: str) -> str:
        """Name the task that the user will wait for. The Jacobian takes longer than any other."""
        return "jacobian" if self._refitter.lacks_jacobian(self.layer) else task

    def _forget_edited_reply(self) -> None:
        """Keep only the unedited reply, unless that failed and deserves another try."""
        before = self._replies.get("before")
        self._replies = {} if before is None else {"before": before}

    def _write_replies(self) -> None:
        """Generate the missing replies. The page asks only when its sliders rest, as it is slow."""
        with self._running("replies"):
            if "before" not in self._replies:
                before = self._closeup.reply(no_edit(self._study.probes))
                self._replies = self._replies | {"before": before}
            if "after" not in self._replies:
                after = self._closeup.reply(self._previewed_edit(), self.heads)
                self._replies = self._replies | {"after": after}

    def _on_setting(self, change: Any) -> None:
        if self._is_changing_several:
            self._forget_edited_reply()  # the user's own observers may run before the replay
        elif change["name"] == "method":
            layer, alpha = self._refitter.setting
            self._apply({"layer": layer, "alpha": alpha})
        else:
            self._apply({})

    def _apply(self, setting: dict[str, Any]) -> None:
        """Set these attributes together, and then show the answer once."""
        with self._showing_failed_edit(), self._running("edit"):
            self._is_changing_several = True
            try:
                with self.hold_trait_notifications():
                    for name, value in setting.items():
                        setattr(self, name, value)
            finally:
                self._is_changing_several = False
            if not self._follow_the_model():
                self._replay()

    def _on_request(self, _: Any, request: dict[str, Any], buffers: Any) -> None:
        """Do what the page asks. It sends nothing more until `_answered` has this request's id."""
        try:
            if setting := {name: request[name] for name in _SETTINGS if name in request}:
                self._apply(setting)
            if "_row" in request:
                self._ask_from_page(request["_row"], request.get("typed", {}))
            if "replies" in request:
                self._reply_to_page()
        finally:
            self._answered = request["id"]

    def _ask_from_page(self, row: int | None, typed: dict[str, Any]) -> None:
        def show(problem: str) -> None:
            self._question_problem = problem

        with showing_errors(show):
            if row is None:
                self.ask(Question(typed["text"], typed["options"], id="typed"))
            else:
                self.ask(self._prompts[row].question, self._prompts[row].rotation)

    def _reply_to_page(self) -> None:
        def show(problem: str) -> None:
            # Without the Nones the page would ask again, and for ever.
            self._replies = {"before": None, "after": None} | self._replies
            self._problem = problem

        with showing_errors(show):
            self._follow_the_model()
            self._write_replies()

    def _showing_failed_edit(self) -> AbstractContextManager[None]:
        """Replace the edited answer with any error, so that the old answer does not stand."""

        def show(problem: str) -> None:
            with self.hold_sync():
                self._edited, self._problem = {}, problem
                self._replies = self._replies | {"after": None}

        return showing_errors(show)

    @contextmanager
    def _running(self, task: str) -> Iterator[None]:
        """Tell the page what runs during this block, so that it dims what will change."""
        outer, self._task = self._task, task
        try:
            yield
        finally:
            self._task = outer
