"""A study's settings. `run_study`'s arguments and the command's flags both come from here."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from kappa_lens.data.prompts import PromptFormat
from kappa_lens.utils.errors import KappaLensError
from kappa_lens.utils.memory import DEFAULT_MEMORY, Budget

PAPER_PROTOCOL, AUTHORS_PROTOCOL = "paper", "paper:authors"
HARM, BANDS = "harm", "bands"  # what `skip` takes besides the controls' names


@dataclass(frozen=True, kw_only=True)
class StudyConfig:
    """The settings of a study, which `run_study` takes as keywords and `kappa-lens run` as flags.

    Attributes:
        recipe: "default", or "paper" for the published probes, layer rule and strengths.
        protocol: "paper", for its recipe with its option symbols and orders. "paper:authors" also
            follows its authors' prompt, layers and edited positions for the model and the set.
        prompt_format: How a question is shown.
        label_free: Also fit an edit without the answer key, which becomes the study's own. The
            questions then need no answers.
        mlp: Also fit a non-linear knowledge probe, and its edit.
        portable: Also fit the option probe, the general reader and portable KAPPA. They take room
            for more activations an option, and once a model, a pass over the general set.
        baselines: The rivals to run, by name, such as caa and cyclic. By default all of them.
        methods: Your own, by name. Each is given a `kl.Training`, and returns a list of `kl.Edit`
            or `kl.Rescoring`.
        controls: Run the controls and the geometry's bands, and check the edits for harm.
        skip: Controls to leave out, by name, such as untrained_model and cloze. "harm" stands for
            the checks for harm, and "bands" for the geometry's.
        extras: "all", or any of few_shot, true_false, label_curve, held_out_categories and loreft,
            which are slower.
        folds: Test every question, by cross-validation with this many folds.
        seeds: Also repeat the study over this many new splits, and report the spread. From Python,
            a list gives the splits' seeds.
        first_layers: Where an edit may start, in place of the recipe's choice. A run of layers is
            cut short at the last one.
        alphas: The values of α to try, in place of the recipe's.
        betas: Likewise for β.
        seed: Seeds any sample, the splits that the source lacks, the controls and the intervals.
        cache: Reuse and store what the model computes.
        memory: GiB for activations, beyond which they go to disk.
    """

    recipe: str | None = None
    protocol: str | None = None
    prompt_format: PromptFormat | None = None
    label_free: bool = False
    mlp: bool = False
    portable: bool = True
    baselines: Sequence[str] | None = None
    methods: Mapping[str, Any] | None = None
    controls: bool = True
    skip: Sequence[str] = ()
    extras: Sequence[str] = ()
    folds: int | None = None
    seeds: int | Sequence[int] | None = None
    first_layers: Sequence[int] | None = None
    alphas: Sequence[float] | None = None
    betas: Sequence[float] | None = None
    seed: int = 0
    cache: bool = True
    memory: float = DEFAULT_MEMORY

    def __post_init__(self) -> None:
        """Check what needs no questions, and turn arrays and tensors into plain values."""
        if self.protocol not in (None, PAPER_PROTOCOL, AUTHORS_PROTOCOL):
            raise KappaLensError(
                f"Unknown protocol {self.protocol!r}; use 'paper' or {AUTHORS_PROTOCOL!r}."
            )
        Budget(self.memory)
        seed = _checked_seed(self.seed)
        further_seeds = _further_seeds(self.seeds, seed)
        plain = {
            "extras": [self.extras] if isinstance(self.extras, str) else list(self.extras),
            "skip": [self.skip] if isinstance(self.skip, str) else list(self.skip),
            "seed": seed,
            "seeds": int(self.seeds) if isinstance(self.seeds, Integral) else further_seeds,
            "first_layers": _whole_numbers("first_layers", self.first_layers),
            "alphas": checked_numbers("alphas", self.alphas),
            "betas": checked_numbers("betas", self.betas),
        }
        for name, value in plain.items():
            object.__setattr__(self, name, value)

    @property
    def recipe_name(self) -> str:
        """The recipe that was named, or else the one that goes with the protocol."""
        return self.recipe or ("paper" if self.protocol else "default")

    def runs(self, control: str) -> bool:
        """Say whether that control is switched on, and not skipped."""
        return self.controls and control not in self.skip

    @property
    def further_seeds(self) -> list[int]:
        """The seeds of the repeats that `seeds` asks for."""
        return _further_seeds(self.seeds, self.seed) or []


def _checked_seed(seed: int) -> int:
    if not 0 <= seed < 2**32:
        raise KappaLensError(f"The seed is {seed}; give a whole number from 0 to 2³² − 1.")
    return int(seed)


def _further_seeds(seeds: Any, seed: int) -> list[int] | None:
    """List the seeds of the repeats. A count stands for those that follow the study's own."""
    if seeds is None:
        return None
    if isinstance(seeds, Integral):
        listed = [(seed + offset) % 2**32 for offset in range(1, int(seeds) + 1)]
    else:
        listed = list(seeds) if isinstance(seeds, Iterable) else []
    if not all(isinstance(each, Integral) for each in listed) or len(set(listed)) < 2:
        raise KappaLensError(
            f"seeds is {seeds!r}; a spread needs a count of 2 or more, or a list of as many seeds."
        )
    return [_checked_seed(each) for each in listed]


def checked_layers(layers: Sequence[int] | None, depth: int, name: str = "layers") -> list[int]:
    """Return the layers, each once and in order. None gives an empty list."""
    given = checked_numbers(name, layers) or []
    if not all(layer in range(depth) for layer in given):
        raise KappaLensError(f"{name} is {layers}; give a list of layers from 0 to {depth - 1}.")
    return sorted(set(map(int, given)))


def _whole_numbers(name: str, values: Sequence[int] | None) -> list[int] | None:
    numbers = checked_numbers(name, values)
    if numbers is None:
        return None
    if any(number != int(number) for number in numbers):
        raise KappaLensError(f"{name} is {values!r}; give a list of whole numbers.")
    return [int(number) for number in numbers]


def checked_numbers(name: str, values: Sequence[float] | None) -> list[float] | None:
    """Return a list of finite numbers as Python's own, or None for None."""
    if values is None:
        return None
    given: list[Any] = list(values) if isinstance(values, Iterable) else []
    is_number = [hasattr(value, "__float__") and not getattr(value, "ndim", 0) for value in given]
    if all(is_number):
        numbers = [value.item() if hasattr(value, "item") else value for value in given]
        # A mask would pass for a list of zeros and ones, and `all` also refuses an empty list.
        is_mask = all(isinstance(number, bool) for number in numbers)
        if not is_mask and all(map(math.isfinite, numbers)):
            return numbers
    raise KappaLensError(f"{name} is {values!r}; give a list of finite numbers.")
