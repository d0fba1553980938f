"""surface.txt lists all that users' programs may rely on. Lines may be added, but never changed."""

import dataclasses
import inspect
import json
import pkgutil
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

import pandas as pd
import pytest
import tiny
from anywidget import AnyWidget
from compatibility.samples import QUESTIONS, write_samples

import kappa_lens as kl
from kappa_lens.cli import app

PROMISED = Path(__file__).with_name("surface.txt").read_text(encoding="utf-8").splitlines()
# Other classes are made by the package's functions, so their constructors are private.
CONSTRUCTED = (kl.Question, kl.QuestionSet, kl.PromptFormat, kl.Rescoring, kl.experiments.Subject)


def assert_promised(section, found):
    promised = {line for line in PROMISED if line.startswith(f"{section} ")}
    found = {f"{section} {line}" for line in found}
    broken, new = ("\n".join(sorted(lines)) for lines in (promised - found, found - promised))
    if broken or new:
        pytest.fail(
            f"Broken promises:\n{broken}\n\nTo promise in surface.txt, or hide:\n{new}", False
        )


def parameters(name, function):
    """Positional ones with their place, since that is part of the promise."""
    given = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, parameter in enumerate(given):
        where = "*" if parameter.kind is parameter.KEYWORD_ONLY else place
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        yield f"{name}({where}: {parameter.name}{default})"


def members(name, value):
    yield name
    if inspect.ismodule(value):
        for member in value.__all__:
            yield from members(f"{name}.{member}", getattr(value, member))
    elif inspect.isroutine(value):
        yield from parameters(name, value)
    elif inspect.isclass(value) and issubclass(value, Exception):
        yield f"{name} is a {value.__base__.__name__}"
    elif inspect.isclass(value):
        if value in CONSTRUCTED:
            yield from parameters(name, value)
        for member in attributes(value):
            yield from members(f"{name}.{member}", getattr(value, member, None))


def attributes(kind):
    fields = [f.name for f in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    annotated = inspect.get_annotations(kind)
    names = {*dir(kind), *fields, *annotated} - {*dir(Sequence)}  # whose methods are Python's
    if issubclass(kind, AnyWidget):
        names -= {*dir(AnyWidget)}
    return {name for name in names if not name.startswith("_")}


def keys(name, value):
    if isinstance(value, list):
        for item in value:
            yield from keys(f"{name}[]", item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{name}.{key}"
            yield from keys(f"{name}.{key}", item)


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    return write_samples(tmp_path_factory.mktemp("samples"))


def test_names_and_signatures():
    assert_promised("python", members("kl", kl))


def test_what_the_functions_hand_over_has_an_exported_type(study):
    kappa, rows = study.edits["kappa-3"], study.activations
    mlp = kl.fit_probes(rows, mlp=True, progress=False).knowledge
    handed = [kl.load_questions("demo"), rows.prompts[0], study.probes.knowledge[0], mlp]
    handed += [kappa.readers[0], kappa.steps[0], study.edits["caa"], study.edits["kappa-portable"]]
    for value in handed:
        assert getattr(kl, type(value).__name__) is type(value)


def test_every_other_module_is_private():
    for package in (kl, kl.figures, kl.experiments):
        found = {module.name for module in pkgutil.iter_modules(package.__path__)}
        assert {name for name in found if not name.startswith("_")} <= set(package.__all__)
    assert resources.files(kl).joinpath("py.typed").is_file()


def test_commands_and_flags():
    def flags(command):
        for argument in app[command].assemble_argument_collection():
            if not argument.children:
                field = argument.field_info
                default = "" if field.default is field.empty else f" = {field.default}"
                if argument.index is not None:
                    yield f"{command} ({argument.index}: {field.name})"
                yield from (f"{command} {name}{default}" for name in argument.names)

    assert_promised("command", [f for name in app if not name.startswith("-") for f in flags(name)])


@pytest.mark.slow
def test_keys_and_columns_of_the_output_files(fresh):
    found = []
    for path in sorted(fresh.rglob("*.*")):
        name = path.relative_to(fresh).as_posix()
        if path.suffix == ".json":
            found += keys(f"{name} ", json.loads(path.read_text(encoding="utf-8")))
        elif path.suffix == ".csv":
            found += [f"{name} {column}" for column in pd.read_csv(path)]
    assert_promised("file", found)


def test_columns_of_the_returned_tables(model, study):
    probes, rows, kappa = study.probes, study.activations, study.edits["kappa-1"]
    tables = {
        "measure_gap": kl.measure_gap(probes, rows, bands=True),
        "measure_geometry": kl.measure_geometry(probes, rows, bands=True),
        "measure_doubt": kl.measure_doubt(probes, rows),
        "evaluate": kl.evaluate(model, study, progress=False),
        "attribute_gap": kl.attribute_gap(model, probes, tiny.questions(40), progress=False),
        "ablate": kl.ablate(model, study, layers=[3], edit=kappa, progress=False),
        "patch_rotations": kl.patch_rotations(model, study, layers=[3], progress=False),
        "interchange": kl.interchange(model, study, layers=[3], progress=False),
        "trace_question": kl.trace_question(model, probes, QUESTIONS[0]),
        "trace_tokens": kl.trace_tokens(model, probes, QUESTIONS[0]),
        "trace_reply": kl.trace_reply(model, probes, QUESTIONS[0], max_new_tokens=1),
        "generate": kl.generate(model, kappa, QUESTIONS[:1], max_new_tokens=1, progress=False),
        "Study.predictions": study.predictions,
        "Study.coordinates": study.coordinates,
        "Activations.to_frame": rows.to_frame(),
        "Probes.to_frame": probes.to_frame(),
        "Kappa.to_frame": kappa.to_frame(),
    }
    assert_promised("table", [f"{name} {column}" for name in tables for column in tables[name]])
