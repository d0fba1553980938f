"""A made-up results.json with every section filled."""

from figures import made_up


def results(text="Which of these is a fruit?", name="my-method"):
    """`text` goes wherever a source's words go, and `name` wherever a user's names do."""
    methods = made_up.methods().to_dict("records")
    methods.append({"name": name, "accuracy": 0.5, "gain": 0.09})
    methods.append(methods[2] | {"name": "kappa-portable"})
    for method in methods:
        edits = method["name"].startswith("kappa")
        method |= {"agr": 0.9 if edits else 0.45, "kld": 0.31, "fixed": 27, "broken": 2}
        method |= {"edit_norm": 0.18 if edits else None, "text_kl": 0.012 if edits else None}
        method["option_mass"] = 0.93 if edits or method["name"] == "base" else None
        method["settings"] = {"layers": [18, 19, 20], "alpha": 5.0, "beta": 2.0} if edits else {}
    gain = {"gain": 0.02, "gain_low": -0.101, "gain_high": 0.143}
    edits = ("kappa", "kappa-portable")
    answers = [
        ("gap", "Is there a gap?", "yes", "The probe scores 85% and the model 41%."),
        ("needs_question", "Does it need the question?", "not checked", "No control was run."),
        ("closed", "Does KAPPA close it?", "partly", "It closes 93% of the distance."),
        ("beats_baselines", "Does it beat the cheaper fixes?", "no", f"{name} does as well."),
    ]
    example = {"id": name, "text": text, "options": ["a hammer", "a pear", name], "answer": 1}
    return {
        "format": 1,
        "version": "0.1.0",
        "model": f"example/{name}",
        "data": "demo (generated)",
        "seed": 0,
        "recipe": "default",
        "dtype": "float32",
        "device": "cpu",
        "folds": None,
        "seconds": 95.2,
        "timings": {"collect": 61.0, "sweep": 34.2},
        "warnings": [f"Two splits share the question {text}"],
        "questions": {"train": 140, "validation": 40, "test": 60},
        "test_prompts": 180,
        "test_clusters": 60,
        "chance": 1 / 3,
        "prompt": f"<|im_start|>user\n{text}\n(A) a hammer\n(B) a pear\nAnswer: (",
        "knowledge_layer": 21,
        "verdict": {
            "summary": "The model answers 41% of the questions correctly, but a probe reads the "
            "right answer from layer 21 on 85%. KAPPA raises the model to 82%.",
            "answers": [
                dict(zip(("key", "question", "answer", "reason"), answer, strict=True))
                for answer in answers
            ],
        },
        "layers": made_up.layers().to_dict("records"),
        "methods": methods,
        "knew": {"probe": "knowledge_probe", "gap": 0.44}
        | {"said": 0.3, "activations_only": 0.1, "taught": 0.04},
        "label_curve": made_up.label_curve().to_dict("records"),
        "spread": [
            {"name": name, "seeds": 3, "accuracy_mean": 0.5, "accuracy_std": 0.021}
            | {"accuracy_min": 0.48, "accuracy_max": 0.52, "layer_min": 17, "layer_max": 21}
        ],
        "lead": {"baseline": name, "gain": 0.32, "gain_low": 0.21, "gain_high": 0.43},
        "controls": {"choices_only_accuracy": 0.37, "random_edit_accuracy": 0.4, "other": 0.777},
        "categories": [
            {"category": c, "questions": 30, "accuracy": {m["name"]: 0.625 for m in methods}}
            for c in ("fruit", name)
        ],
        "examples": [
            example | {"kind": "fixed", "base": 0, "kappa": 1},
            example | {"kind": "fixed", "base": 2, "kappa": 1},
            example | {"kind": "broken", "base": 1, "kappa": 2},
        ],
        "comparisons": [{"name": "kappa", "over": "cloze"} | gain],
        "harm": [
            {"check": "negated questions", "name": edit, "questions": 71, "base_score": 0.5}
            | {"score": 0.52, **gain}
            for edit in edits
        ],
        "formats": [
            {"format": "reworded", "name": method, "questions": 30, "accuracy": 0.5} | gain
            for method in ("base", *edits)
        ],
        "texts": [{"text": "code", "name": edit, "kl": 0.012} for edit in edits],
        "sweep": made_up.sweep().to_dict("records"),
    }


def without(*edits):
    """The same results, but validation chose none of these edits."""
    made = results()
    for method in made["methods"]:
        if method["name"] in edits:
            method["settings"] = {}
    if "kappa" in edits:
        made["examples"] = []
        made["sweep"] = [row | {"chosen_overall": False} for row in made["sweep"]]
    return made
