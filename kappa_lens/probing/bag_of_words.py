"""Answer from the options' words alone, which shows what a probe could learn without a model."""

from collections.abc import Callable
from functools import partial

import torch
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression

from kappa_lens.data.prompts import questions_of
from kappa_lens.maths.options import Logits, accuracy, padded_logits
from kappa_lens.probing.activations import Activations

_INVERSE_PENALTIES = (0.1, 1, 10)


def shown_options(rows: Activations) -> list[list[str]]:
    """List each prompt's options in the order shown."""
    return [[prompt.question.options[n] for n in prompt.order] for prompt in rows.prompts]


def bag_of_words(activations: Activations) -> Callable[[Activations], Logits]:
    """Fit a logistic regression from an option's words, and word pairs, to whether it is right."""
    train, validation = activations.split("train"), activations.split("validation")
    questions = questions_of(train.prompts)
    words = CountVectorizer(token_pattern=r"\w+|[^\w\s]", ngram_range=(1, 2), binary=True)
    counts = words.fit_transform([option for q in questions for option in q.options])
    is_right = [index == q.answer for q in questions for index in range(len(q.options))]

    def logits(classifier: LogisticRegression, rows: Activations) -> Logits:
        options = words.transform([option for shown in shown_options(rows) for option in shown])
        scores = torch.tensor(classifier.decision_function(options))
        return padded_logits(scores.split(rows.n_options.tolist()), rows.option_logits.shape[1])

    # Weighting every row by C has the same optimum, and scikit-learn 1.10 deprecates C itself.
    fits = [
        LogisticRegression(max_iter=1000).fit(counts, is_right, [weight] * len(is_right))
        for weight in _INVERSE_PENALTIES
    ]
    best = max(fits, key=lambda fit: accuracy(logits(fit, validation), validation.answers))
    return partial(logits, best)
