"""Controls that answer from the options' wording alone, with no model and no question."""

import torch

from kappa_lens.maths.options import Logits, padded_logits
from kappa_lens.probing.activations import Activations
from kappa_lens.probing.bag_of_words import bag_of_words, shown_options
from kappa_lens.study.controls.base import Control, Scorer
from kappa_lens.study.fold import Fold


class BagOfWords(Control):
    name = "bag_of_words"
    title = "a bag of the options' words"
    about = "Needs neither the model nor the question."
    is_blind = True

    def scorer(self, fold: Fold) -> Scorer:
        return bag_of_words(fold.activations)


class LongestOption(Control):
    name = "longest_option"
    title = "picking the longest option"
    about = "Needs no model."
    is_blind = True

    def scorer(self, fold: Fold) -> Scorer:
        def score(rows: Activations) -> Logits:
            lengths = [torch.tensor(list(map(len, options))) for options in shown_options(rows)]
            return padded_logits(lengths, rows.option_logits.shape[1])

        return score


CONTROLS: list[type[Control]] = [BagOfWords, LongestOption]
