"""The words that the verdicts share."""

from kappa_lens.study.scores import Guess, Scores

Answer = tuple[str, str]  # yes, partly, no, unclear or not checked; and the reason

TITLES = {
    "base": "the unedited model",
    "knowledge_probe": "the knowledge probe",
    "option_probe": "the option probe",
    "general_probe": "the general reader, which was fitted on other questions,",
    "label_free_probe": "the label-free probe",
    "kappa": "KAPPA",
    "kappa-label-free": "label-free KAPPA",
    "kappa-portable": "portable KAPPA",
}
CONTROL_TITLES = {
    "choices_only": "a probe that never sees the question",
    "choices_only_mlp": "an MLP probe that never sees the question",
    "choices_only_option": "an option probe that never sees the question",
    "bag_of_words": "a bag of the options' words",
    "longest_option": "picking the longest option",
    "untrained_model": "the same probe on an untrained model",
    "untrained_model_option": "the same probe on an untrained model",
    "model_plus_shortcut": "the model's logits combined with the options alone",
    "cloze": "scoring each option's text",
    "true_false": "asking whether each option is true",
    "few_shot": "a few-shot prompt",
    "cyclic": "averaging over the options' orders",
}


def opening(text: str) -> str:
    """With a capital, to begin a sentence."""
    return text[0].upper() + text[1:]


def doubted(answer: Answer, doubt: str) -> Answer:
    return ("unclear", f"{answer[1]} {doubt}") if answer[0] in ("yes", "partly") else answer


def no_better(scores: Scores, guess: Guess) -> str:
    return f"not clearly better than {guess.value}, {scores.accuracy(guess):.1%}"
