import warnings

import pytest
import tiny

import kappa_lens as kl


@pytest.fixture(scope="package", params=tiny.KINDS, ids="-".join)
def family(request, tmp_path_factory):
    """A model of each family and generation, and probes that read before its last layer."""
    model = tiny.build(*request.param, tmp_path_factory.mktemp("family"))
    with warnings.catch_warnings(action="ignore", category=kl.KappaLensWarning):
        rows = kl.collect(model, tiny.questions(10), progress=False)
        return model, tiny.best_at(kl.fit_probes(rows, progress=False), 2)
