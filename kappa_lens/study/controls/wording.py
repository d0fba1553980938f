"""Ways to answer from the options' wording alone, with no model and no question."""

from functools import partial

import torch
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression

from kappa_lens.data.prompts import questions_of
from kappa_lens.maths.options import Logits, accuracy, padded_logits
from kappa_lens.probing.activations import Activations
from kappa_lens.study.controls.refitting import Scorer


def _shown(rows: Activations) -> list[list[str]]:
    return [[prompt.question.options[i] for i in prompt.order] for prompt in rows.prompts]


def longest_option(rows: Activations) -> Logits:
    lengths = [torch.tensor([len(option) for option in shown]) for shown in _shown(rows)]
    return padded_logits(lengths, rows.option_logits.shape[1])


def bag_of_words(activations: Activations) -> Scorer:
    """Logistic regression from an option's words, and pairs of words, to whether it is right."""
    train, validation = activations.split("train"), activations.split("validation")
    questions = questions_of(train.prompts)
    words = CountVectorizer(token_pattern=r"\w+|[^\w\s]", ngram_range=(1, 2), binary=True)
    counts = words.fit_transform([option for q in questions for option in q.options])
    is_right = [index == q.answer for q in questions for index in range(len(q.options))]

    def logits(classifier: LogisticRegression, rows: Activations) -> Logits:
        options = words.transform([option for shown in _shown(rows) for option in shown])
        scores = torch.tensor(classifier.decision_function(options))
        return padded_logits(scores.split(rows.n_options.tolist()), rows.option_logits.shape[1])

    # Weighting every row by C has the same optimum, and scikit-learn 1.10 deprecates C itself.
    fits = [
        LogisticRegression(max_iter=1000).fit(counts, is_right, [c] * len(is_right))
        for c in (0.1, 1, 10)
    ]
    return partial(
        logits, max(fits, key=lambda f: accuracy(logits(f, validation), validation.answers))
    )
