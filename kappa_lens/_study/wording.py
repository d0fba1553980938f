"""Ways to answer from the options' wording alone, with no model and no question."""

from collections.abc import Sequence

import torch
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from kappa_lens._activations import Activations
from kappa_lens._maths.options import Logits, accuracy
from kappa_lens._prompts import questions_of


def _shown(rows: Activations) -> list[list[str]]:
    return [[prompt.question.options[i] for i in prompt.order] for prompt in rows.prompts]


def _padded(scores: Sequence[Tensor], rows: Activations) -> Logits:
    template = torch.zeros(rows.option_logits.shape[1])
    return pad_sequence([template, *scores], batch_first=True, padding_value=-torch.inf)[1:]


def longest_option(test: Activations) -> Logits:
    return _padded([torch.tensor([len(o) for o in shown]).float() for shown in _shown(test)], test)


def bag_of_words(activations: Activations, split: str) -> Logits:
    """Logistic regression from an option's words, and pairs of words, to whether it is right."""
    train, validation, scored = map(activations.split, ("train", "validation", split))
    questions = questions_of(train.prompts)
    words = CountVectorizer(token_pattern=r"\w+|[^\w\s]", ngram_range=(1, 2), binary=True)
    counts = words.fit_transform([option for q in questions for option in q.options])
    is_right = [index == q.answer for q in questions for index in range(len(q.options))]

    def logits(classifier: LogisticRegression, rows: Activations) -> Logits:
        options = words.transform([option for shown in _shown(rows) for option in shown])
        scores = torch.tensor(classifier.decision_function(options)).float()
        return _padded(scores.split(rows.n_options.tolist()), rows)

    # Weighting every row by C has the same optimum, and scikit-learn 1.10 deprecates C itself.
    fits = [
        LogisticRegression(max_iter=1000).fit(counts, is_right, [c] * len(is_right))
        for c in (0.1, 1, 10)
    ]
    return logits(
        max(fits, key=lambda f: accuracy(logits(f, validation), validation.answers)), scored
    )
