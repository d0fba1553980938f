"""Hold the explorer's state, and update the page when it changes."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd
import traitlets
from anywidget import AnyWidget

from kappa_lens.analysis.closeup import Closeup, engine_for
from kappa_lens.data.questions import Question
from kappa_lens.edits.kappa import Kappa, no_edit
from kappa_lens.edits.portable import PortableKappa
from kappa_lens.engine import Head, head_ablation_hooks
from kappa_lens.explorer import views
from kappa_lens.explorer.question_list import list_prompts
from kappa_lens.explorer.refitting import refitters_for
from kappa_lens.probing.activations import hook_name
from kappa_lens.study.result import Study
from kappa_lens.utils.adapters import Hook
from kappa_lens.utils.errors import KappaLensError, require_choice, require_kind, warn
from kappa_lens.utils.weights import weights_stamp


def explore(model: Any, study: Study, *, fwd_hooks: Sequence[Hook] = ()) -> "Explorer":
    """Open a live view of one question at a time, for JupyterLab, VS Code and Colab.

    `fwd_hooks` apply to the unedited and the edited side alike, as do the hooks on the model.
    """
    require_kind(study, Study, "kl.run_study(model, questions)")
    return Explorer(model, study, fwd_hooks)


def _read(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


class Explorer(AnyWidget):
    """The widget that `explore` returns. Its attributes and its controls follow each other.

    Attributes:
        method: "kappa-portable" or "kappa". Setting it goes back to the study's layer and α.
        layer: The first of KAPPA's layers. At the last layer the portable edit chooses among the
            labels, and at any other it writes along the Jacobian.
        alpha: The edit's strength. With 0 there is no edit.
        heads: The (layer, head) pairs that write nothing at the last token, on the edited side.
    """

    _esm, _css = _read("page.js"), _read("page.css")

    method = traitlets.Unicode().tag(sync=True)
    layer = traitlets.CInt().tag(sync=True)
    alpha = traitlets.CFloat().tag(sync=True)
    heads: Any = traitlets.List().tag(sync=True)
    # From here to the page.
    _about: Any = traitlets.Dict().tag(sync=True)
    _row = traitlets.Int(None, allow_none=True).tag(sync=True)  # None for a typed question
    _prompt: Any = traitlets.Dict().tag(sync=True)
    _edited: Any = traitlets.Dict().tag(sync=True)
    _replies: Any = traitlets.Dict().tag(sync=True)
    _problem = traitlets.Unicode().tag(sync=True)

    def __init__(self, model: Any, study: Study, fwd_hooks: Sequence[Hook]) -> None:
        self._model = model
        self._study = study
        self._fwd_hooks = fwd_hooks
        self._prompts = study.activations.split("test").prompts
        self._start_engine()
        self._weights = weights_stamp(self._engine.model.modules)

        shape = self._engine.model
        settings = {name: refitter.setting for name, refitter in self._refitters.items()}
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
        self._is_resetting = False

        fixed = (n for n, entry in enumerate(entries) if entry["outcomes"].get(method) == "fixed")
        self._pick(next(fixed, 0))
        self.observe(self._on_setting, ["method", "layer", "alpha", "heads"])
        self.on_msg(self._on_message)

    def __repr__(self) -> str:
        return f"<Explorer: {self.method} at layer {self.layer}, α = {self.alpha:g}>"

    @property
    def question(self) -> Question:
        """The question that is shown."""
        return self._closeup.prompt.question

    def ask(self, question: Question, rotation: int = 0) -> None:
        """Show any question. It needs no answer."""
        self._renew_engine()
        self._show(question, rotation, row=None)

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
        self._write_replies()
        closeup, edit = self._closeup, self._previewed_edit()
        before, after = closeup.prompt_pass.unedited, closeup.last_token(edit, self.heads)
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
        require_choice("method", proposal["value"], self._refitters)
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

    @traitlets.validate("heads")
    def _checked_heads(self, proposal: Any) -> list[Head]:
        given = proposal["value"]
        known = list(product(self._about["attention"], range(self._about["heads"])))
        pairs = [tuple(pair) if isinstance(pair, list | tuple) else pair for pair in given]
        if not all(pair in known for pair in pairs):
            raise KappaLensError(
                f"heads is {given}; list (layer, head) pairs, from {known[0]} to {known[-1]}."
            )
        return [pair for pair in known if pair in pairs]

    def _previewed_edit(self) -> Kappa | PortableKappa:
        return self._refitters[self.method].preview(self.layer, self.alpha)

    def _exported_edit(self) -> Kappa | PortableKappa:
        self._follow_the_model()
        return self._refitters[self.method].export(self.layer, self.alpha)

    def _pick(self, row: int) -> None:
        self._show(self._prompts[row].question, self._prompts[row].rotation, row)

    def _show(self, question: Question, rotation: int, row: int | None) -> None:
        self._closeup = Closeup.of(self._engine, self._study.probes, question, rotation)
        with self.hold_sync():
            # The count tells the page of a question that is shown again, whose replies are gone.
            count = self._prompt.get("count", 0) + 1
            self._prompt = views.prompt_view(self._closeup) | {"count": count}
            self._row = row
            self._replies = {}
            self._replay()

    def _start_engine(self) -> None:
        self._engine = engine_for(self._model, self._study.probes, self._fwd_hooks)
        self._refitters = refitters_for(self._engine, self._study)

    def _renew_engine(self) -> bool:
        """Start a new engine if the model's hooks or weights have changed, and say so."""
        weights = weights_stamp(self._engine.model.modules)
        if weights == self._weights and self._engine.model.has_same_hooks():
            return False
        self._start_engine()
        self._weights = weights
        return True

    def _follow_the_model(self) -> bool:
        """Show the question again if the model has changed, and say whether it has."""
        has_changed = self._renew_engine()
        if has_changed:
            self._show(self.question, self._closeup.prompt.rotation, self._row)
        return has_changed

    def _replay(self) -> None:
        self._edited, self._problem = {}, ""
        self._replies = {stage: text for stage, text in self._replies.items() if stage == "before"}
        with self._showing_errors():
            edit = self._previewed_edit()
            last = self._closeup.last_token(edit, self.heads)
            self._edited = views.stage_view(self._closeup, last) | {"layers": edit.layers}

    def _write_replies(self) -> None:
        """Generate the missing replies. The page asks only when its sliders rest, as it is slow."""
        if "before" not in self._replies:
            self._replies = {"before": self._closeup.reply(no_edit(self._study.probes))}
        if "after" not in self._replies and self._edited:
            after = self._closeup.reply(self._previewed_edit(), self.heads)
            self._replies = self._replies | {"after": after}

    def _on_setting(self, change: Any) -> None:
        if self._is_resetting:
            return
        with self.hold_sync():
            if change["name"] == "method":
                self._is_resetting = True
                self.layer, self.alpha = self._refitters[self.method].setting
                self._is_resetting = False
            if not self._follow_the_model():
                self._replay()

    def _on_message(self, _: Any, message: dict[str, Any], buffers: Any) -> None:
        try:
            with self._showing_errors():
                if message["kind"] == "pick":
                    self._renew_engine()
                    self._pick(message["row"])
                elif message["kind"] == "ask":
                    self.ask(Question(message["text"], message["options"], id="typed"))
                else:
                    self._follow_the_model()
                    self._write_replies()
        finally:
            self.send({"kind": "done"})

    @contextmanager
    def _showing_errors(self) -> Iterator[None]:
        """Show any error on the page, since Jupyter would hide it in its log."""
        try:
            yield
        except KappaLensError as error:
            self._problem = str(error)
        except Exception as error:  # from a user's hook, say
            self._problem = f"{type(error).__name__}: {error}"
            raise
