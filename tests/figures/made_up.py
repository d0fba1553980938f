"""Made-up frames in the shapes that a study gives."""

from itertools import product

import numpy as np
import pandas as pd

HOSTILE = '</script><script>window.hacked=1</script><img src=x onerror="window.hacked=1">'


def layers(n=30, hook_point="resid_post", peak=0.85):
    rise = 1 / (1 + np.exp(-12 * (np.arange(n) / n - 0.5)))
    return pd.DataFrame(
        {
            "layer": range(n),
            "hook_point": hook_point,
            "knowledge_accuracy": 1 / 3 + (peak - 1 / 3) * rise,
            "prediction_accuracy": 0.6 + 0.39 * rise,
            "lens_accuracy": 0.31 + 0.1 * rise,
            "model_accuracy": 0.41,
            "chance": 1 / 3,
            "agr": 0.3 + 0.15 * rise,
            "kld": 0.2 + 2 * rise,
            "mean_angle": 70 + 15 * rise,
            "cka": 0.2 + 0.4 * rise,
            "knowledge_unembedding_angle": 88 - 6 * rise,
            "knowledge_unembedding_cka": 0.1 + 0.1 * rise,
            "prediction_unembedding_angle": 87 - 25 * rise,
            "prediction_unembedding_cka": 0.15 + 0.7 * rise,
            "null_angle_low": 86.0,
            "null_angle_high": 89.0,
            "null_cka_low": 0.02,
            "null_cka_high": 0.12,
            "ceiling_angle_low": 75 - 40 * rise,
            "ceiling_angle_high": 82 - 40 * rise,
            "ceiling_cka_low": 0.3 + 0.6 * rise,
            "ceiling_cka_high": 0.4 + 0.57 * rise,
        }
    )


def label_curve():
    curves = {"trained": [0.6, 0.75, 0.85], "untrained": [0.33, 0.35, 0.4]}
    return pd.DataFrame(
        {"probe": "knowledge_probe", "model": model, "questions": questions, "accuracy": accuracy}
        | {"accuracy_low": accuracy - 0.05, "accuracy_high": accuracy + 0.05}
        for model, curve in curves.items()
        for questions, accuracy in zip((8, 16, 140), curve, strict=True)
    )


def heads(n=12, n_heads=4):
    frames = [layers(n, "z", 0.4 + 0.1 * head).assign(head=head) for head in range(n_heads)]
    return pd.concat(frames).assign(lens_accuracy=None)


def coordinates(n=120):
    random = np.random.default_rng(0)
    knowledge = random.normal(2, 2, n)
    prompts = {"id": [f"q{i // 3}" for i in range(n)], "rotation": np.arange(n) % 3}
    stages = {"before": random.normal(0, 1, n), "after": 5 * knowledge + random.normal(0, 1, n)}
    return pd.concat(
        pd.DataFrame(prompts).assign(stage=s, knowledge=knowledge, prediction=p, correct=p > 0.3)
        for s, p in stages.items()
    )


def sweep():
    rows = [{"method": "base", "accuracy": 0.4}, {"method": "caa", "alpha": 7, "accuracy": 0.99}]
    for n, first, alpha, beta in product((1, 3, 6), (15, 18, 21), (1, 2, 5, 10, 30), (0, 2, 4)):
        rows.append(
            {
                "method": f"kappa-{n}",
                "n_layers": n,
                "first_layer": first,
                "alpha": alpha,
                "beta": beta,
                "accuracy": 0.85 - 0.3 / (alpha + beta) - 0.02 * abs(first - 18) - 0.02 * n,
                "edit_norm": 0.04 * alpha,
                "option_mass": 0.9,
                "eligible": alpha * n < 60,
                "chosen": (first, alpha, beta) == (18, 5, 2),
                "chosen_overall": (n, first, alpha, beta) == (3, 18, 5, 2),
            }
        )
    return pd.DataFrame(rows).assign(fold=None)


def attribution(n=12, n_heads=4):
    random = np.random.default_rng(0)
    parts = [("attention", None), ("mlp", None), *(("head", head) for head in range(n_heads))]
    rows = [(layer, *part) for layer in range(n) for part in parts]
    rows += [(n - 2, "edit", None), (None, "embedding", None), (None, "bias", None)]
    frame = pd.DataFrame(rows, columns=["layer", "component", "head"]).convert_dtypes()
    frame["knowledge"], frame["prediction"] = random.normal(0, 0.3, (2, len(frame)))
    return frame.assign(gap=frame["knowledge"] - frame["prediction"])


def effects(keys, columns):
    frame, random = pd.DataFrame(keys), np.random.default_rng(0)
    for name in columns:
        frame[name] = values = random.normal(0, 0.3, len(frame))
        frame[f"{name}_low"], frame[f"{name}_high"] = values - 0.1, values + 0.2
    return frame


def ablation(layers=(0, 1, 2), heads=(0, 1), component="head"):
    keys = [{"layer": n, "head": h, "component": component} for n, h in product(layers, heads)]
    return effects(keys, ["knowledge", "model", "gap"])


def patching():
    keys = [{"layer": n, "role": role} for role, n in product(("options", "last"), range(3))]
    return effects(keys, ["knowledge", "model"]).assign(knowledge_whole=2.0, model_whole=0.5)


def interchange():
    keys = [{"layer": n, "subspace": s} for n, s in product(range(3), ("knowledge", "jacobian"))]
    return effects(keys, ["model", "random"]).assign(model_whole=0.5)


def question(n=12, texts=("a hammer", "a pear", "a violin")):
    rows = []
    readers = ("knowledge", "prediction", "lens")
    for stage, reader, layer in product(("before", "after"), readers, range(n)):
        favourite = 1 if reader == "knowledge" or (stage == "after" and layer > n / 2) else 2
        weights = np.exp([0, 0.2, 0.4] + 4 * layer / n * (np.arange(3) == favourite))
        for slot, probability in enumerate(weights / weights.sum()):
            rows.append((stage, reader, layer, "ABC"[slot], texts[slot], slot == 1, probability))
    columns = ["stage", "reader", "layer", "option", "text", "is_answer", "probability"]
    return pd.DataFrame(rows, columns=columns)


def methods():
    scores = {"base": 0.41, "knowledge_probe": 0.85, "kappa": 0.82, "kappa-1": 0.82}
    scores |= {"kappa-3": 0.78, "caa": 0.43, "dola": 0.38, "recalibration": 0.47}
    frame = pd.DataFrame({"name": list(scores), "accuracy": list(scores.values())})
    gain, is_fix = frame["accuracy"] - 0.41, frame["name"] != "base"
    return frame.assign(gain=gain, gain_low=gain - 0.06 * is_fix, gain_high=gain + 0.05 * is_fix)


def by_category(count, depth=6):
    frames = [
        layers(depth, peak=0.4 + 0.05 * number).assign(questions=20, model_accuracy=0.02 * number)
        for number in range(count)
    ]
    names = [f"subject {number}" for number in range(count)]
    return pd.concat(frames, keys=names, names=["category", None]).reset_index(level=0)


def comparison(labels=("tuned",), depth=6):
    frame = pd.DataFrame(
        {"study": label, "reference": "base", "measure": measure, "layer": layer}
        | {"depth": layer / (depth - 1), "reference_layer": layer}
        | {"difference": 0.01 * layer * (number + 1), "knowledge_angle": 10.0 * number + layer}
        for number, label in enumerate(labels)
        for measure, layer in product(["knowledge_accuracy", "gap"], range(depth))
    )
    difference = frame["difference"]
    return frame.assign(difference_low=difference - 0.045, difference_high=difference + 0.045)
