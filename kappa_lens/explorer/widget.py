"""The explorer's state, and what follows when it changes."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
import traitlets
from anywidget import AnyWidget

from kappa_lens.analysis.closeup import Closeup, engine_for
from kappa_lens.data.questions import Question
from kappa_lens.edits.kappa import Kappa, no_edit
from kappa_lens.edits.portable import PortableKappa
from kappa_lens.engine import silencing_hooks
from kappa_lens.explorer import views
from kappa_lens.explorer.editing import Refitter, chosen_edits, setting_of
from kappa_lens.explorer.picking import listing
from kappa_lens.probing.activations import hook_name
from kappa_lens.study.result import Study
from kappa_lens.utils.adapters import Hook
from kappa_lens.utils.errors import KappaLensError, require_choice, require_kind, warn
from kappa_lens.utils.weights import weights_stamp


def explore(model: Any, study: Study, *, fwd_hooks: Sequence[Hook] = ()) -> "Explorer":
    """A live view of one question at a time, for JupyterLab, VS Code and Colab.

    `fwd_hooks` apply to the unedited and the edited side alike, as do the hooks on the model.
    """
    require_kind(study, Study, "kl.run_study(model, questions)")
    return Explorer(model, study, fwd_hooks)


def _read(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


class Explorer(AnyWidget):
    """What `explore` returns. Setting an attribute moves its control, and the reverse.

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
        self._model, self._study, self._fwd_hooks = model, study, fwd_hooks
        self._chosen, self._prompts = chosen_edits(study), study.activations.split("test").prompts
        self._refitter = Refitter(engine_for(model, study.probes, fwd_hooks), study)
        shape, entries = self._refitter.engine.model, listing(study, self._prompts, self._chosen)
        self._weights = weights_stamp(shape.modules)
        method = max(self._chosen, key=lambda name: bool(self._chosen[name].layers))
        layer, alpha = setting_of(self._chosen[method], study)
        about = {
            "prompts": entries,
            "settings": {name: setting_of(edit, study) for name, edit in self._chosen.items()},
            "depth": shape.n_layers,
            "heads": shape.n_heads,
            "attention": [n for n in range(shape.n_layers) if hook_name("z", n) in shape.points],
        }
        super().__init__(_about=about, method=method, layer=layer, alpha=alpha)
        self._is_moving = False
        fixed = (n for n, entry in enumerate(entries) if entry["outcomes"].get(method) == "fixed")
        self._pick(next(fixed, 0))
        self.observe(self._on_setting, ["method", "layer", "alpha", "heads"])
        self.on_msg(self._on_message)

    def __repr__(self) -> str:
        return f"<Explorer: {self.method} at layer {self.layer}, α = {self.alpha:g}>"

    @property
    def question(self) -> Question:
        """The one that is shown."""
        return self._closeup.prompt.question

    def ask(self, question: Question, rotation: int = 0) -> None:
        """Show any question. It needs no answer."""
        self._show(question, rotation, row=None)

    @property
    def edit(self) -> Kappa | PortableKappa:
        """The edit as it is set now, to apply, evaluate or save."""
        if self.heads:
            warn("An edit cannot switch off heads; explorer.hooks() has them too.")
        return self._whole_edit()

    def hooks(self) -> list[Hook]:
        """The edit's hooks, and those that switch off `heads` at the prompt's last token."""
        return [*silencing_hooks(self.heads, self._model), *self._whole_edit().hooks(self._model)]

    def to_frames(self) -> dict[str, pd.DataFrame]:
        """What is shown, under the name of the figure that draws it: tokens, trace and reply."""
        self._follow_the_model()
        self._write_replies()
        closeup, edit = self._closeup, self._moved_edit()
        before, after = closeup.replayer.unedited, closeup.last_token(edit, self.heads)
        traces = closeup.trace("before", before), closeup.trace("after", after, edit.layers)
        reply = pd.concat(
            [closeup.next_tokens("before", before), closeup.next_tokens("after", after)]
        )
        return {
            "tokens": closeup.tokens(),
            "trace": pd.concat(traces, ignore_index=True),
            "reply": reply.assign(reply=reply["stage"].map(self._replies)).reset_index(drop=True),
        }

    @traitlets.validate("method", "layer", "alpha", "heads")
    def _checked(self, proposal: Any) -> Any:
        name, value, model = proposal["trait"].name, proposal["value"], self._refitter.engine.model
        if name == "method":
            require_choice(name, value, self._chosen)
        elif name == "layer" and value not in range(model.n_layers):
            raise KappaLensError(f"layer is {value}; use 0 to {model.n_layers - 1}.")
        elif name == "alpha" and not math.isfinite(value):
            raise KappaLensError(f"alpha is {value}; give a finite number.")
        elif name == "heads":
            known = [(n, head) for n in self._about["attention"] for head in range(model.n_heads)]
            pairs = [tuple(pair) if isinstance(pair, list | tuple) else pair for pair in value]
            if not all(pair in known for pair in pairs):
                raise KappaLensError(
                    f"heads is {value}; list (layer, head) pairs, from {known[0]} to {known[-1]}."
                )
            return [pair for pair in known if pair in pairs]
        return value

    def _moved_edit(self) -> Kappa | PortableKappa:
        return self._refitter.moved(self._chosen[self.method], self.layer, self.alpha)

    def _whole_edit(self) -> Kappa | PortableKappa:
        self._follow_the_model()
        edit = self._moved_edit()
        if isinstance(edit, PortableKappa) and edit.in_stream:
            return self._refitter.completed(edit)
        return edit

    def _pick(self, row: int) -> None:
        self._show(self._prompts[row].question, self._prompts[row].rotation, row)

    def _show(self, question: Question, rotation: int, row: int | None) -> None:
        if self._has_changed():
            self._weights = weights_stamp(self._refitter.engine.model.modules)
            engine = engine_for(self._model, self._study.probes, self._fwd_hooks)
            self._refitter = Refitter(engine, self._study)
        self._closeup = Closeup.of(self._refitter.engine, self._study.probes, question, rotation)
        with self.hold_sync():
            # The count tells the page of a question that is shown again, whose replies are gone.
            count = self._prompt.get("count", 0) + 1
            self._row, self._prompt = row, views.of_prompt(self._closeup) | {"count": count}
            self._replies = {}
            self._replay()

    def _has_changed(self) -> bool:
        """Another cell may have changed the model's hooks or weights since the last pass."""
        model = self._refitter.engine.model
        return not model.has_same_hooks() or weights_stamp(model.modules) != self._weights

    def _follow_the_model(self) -> None:
        if self._has_changed():
            self._show(self.question, self._closeup.prompt.rotation, self._row)

    def _replay(self) -> None:
        self._edited, self._problem = {}, ""
        self._replies = {stage: text for stage, text in self._replies.items() if stage == "before"}
        with self._telling_the_page():
            last = self._closeup.last_token(edit := self._moved_edit(), self.heads)
            self._edited = views.of_stage(self._closeup, last) | {"layers": edit.layers}

    def _write_replies(self) -> None:
        """These take a pass a token, so the page asks for them only when its sliders rest."""
        if "before" not in self._replies:
            self._replies = {"before": self._closeup.reply(no_edit(self._study.probes))}
        if "after" not in self._replies and self._edited:
            after = self._closeup.reply(self._moved_edit(), self.heads)
            self._replies = self._replies | {"after": after}

    def _on_setting(self, change: Any) -> None:
        if self._is_moving:
            return
        with self.hold_sync():
            if change["name"] == "method":
                self._is_moving = True
                self.layer, self.alpha = setting_of(self._chosen[self.method], self._study)
                self._is_moving = False
            self._follow_the_model()
            self._replay()

    def _on_message(self, _: Any, message: dict[str, Any], buffers: Any) -> None:
        try:
            with self._telling_the_page():
                if message["kind"] == "pick":
                    self._pick(message["row"])
                elif message["kind"] == "ask":
                    self.ask(Question(message["text"], message["options"], id="typed"))
                else:
                    self._follow_the_model()
                    self._write_replies()
        finally:
            self.send({"kind": "done"})

    @contextmanager
    def _telling_the_page(self) -> Iterator[None]:
        """Jupyter would hide the error in its log."""
        try:
            yield
        except KappaLensError as error:
            self._problem = str(error)
        except Exception as error:  # from a user's hook, say
            self._problem = f"{type(error).__name__}: {error}"
            raise
