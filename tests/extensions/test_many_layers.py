"""Why the default recipe reads the knowledge once."""

from dataclasses import replace

import torch

import kappa_lens as kl


def accuracy_after(kappa, residuals, answers, readout):
    """Blocks that change nothing, so each layer sees only the earlier edits."""
    stream, memory = residuals[:, None], {}
    for layer in (*kappa.reads, *kappa.layers):
        stream = stream + kappa.shift(layer, stream, torch.tensor([2]), memory)
    return ((stream[:, 0] @ readout).argmax(-1) == answers).double().mean().item()


def test_rereading_an_edited_stream_undoes_the_edit_and_holding_does_not():
    generator = torch.Generator().manual_seed(0)
    answers = torch.randint(2, (600,), generator=generator)
    leaning, noise = torch.randn(2, 600, generator=generator)
    # The model's leaning leaks into the knowledge feature, so that probe learns to subtract it.
    residuals = torch.stack([2.0 * answers - 1 + 2 * leaning + 0.3 * noise, leaning], dim=1)
    readout = torch.tensor([[0.0, 0.0], [-1.0, 1.0]])
    rows = kl.Activations.from_tensors(
        residuals[:, None].expand(-1, 6, -1), answers, residuals @ readout
    )
    probes = kl.fit_probes(rows, progress=False)

    def scores(fitted):
        edits = (kl.fit_kappa(fitted, layers=range(count), alpha=3) for count in (1, 3, 6))
        return [accuracy_after(edit, residuals, answers, readout) for edit in edits]

    assert min(scores(probes)) > 0.98
    one, _, six = scores(replace(probes, recipe="paper"))
    assert six < 0.1 < 0.98 < one
