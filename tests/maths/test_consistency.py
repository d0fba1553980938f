import pytest
import torch

from kappa_lens._maths.consistency import fit_marker, true_shift


def planted(keys, k, generator, signal=4.0):
    """Each slot has six noisy features of its option; the first is high for the key."""
    options = torch.randn(len(keys), k, 6, generator=generator)
    options[torch.arange(len(keys)), keys, 0] += signal
    shown = torch.stack([options.roll(-r, 1).flatten(1) for r in range(k)], 1)
    ignores_order = 20 * torch.randn(len(keys), 1, 6 * k, generator=generator)
    return shown + ignores_order


@pytest.mark.parametrize("k", [3, 4, 5])
def test_the_marked_option_is_found_and_shuffling_settles_the_shift(k):
    generator = torch.Generator().manual_seed(k)
    keys = torch.randint(k, (300,), generator=generator)
    marker = fit_marker(planted(keys[:200], k, generator, signal=8), seed=0)
    keys = keys[200:]
    orders = torch.rand(100, k, generator=generator).argsort(-1)
    moved = (orders == keys[:, None]).int().argmax(-1)
    found, again = (
        marker.options(planted(marked, k, generator, signal=8)) for marked in (keys, moved)
    )
    assert ((found + true_shift(found, again, orders)) % k == keys).double().mean() > 0.95


@pytest.mark.parametrize("k", [3, 4])
def test_every_shift_is_undone(k):
    generator = torch.Generator().manual_seed(0)
    keys = torch.randint(k, (30,), generator=generator)
    orders = torch.rand(30, k, generator=generator).argsort(-1)
    moved = (orders == keys[:, None]).int().argmax(-1)
    assert [true_shift((keys - c) % k, (moved - c) % k, orders) for c in range(k)] == list(range(k))


def test_a_marked_layer_fits_better_than_noise_or_a_constant():
    generator, keys = torch.Generator().manual_seed(0), torch.zeros(200).long()
    marked, noise = (fit_marker(planted(keys, 3, generator, s), 0).fit for s in (8, 0))
    assert marked > noise > fit_marker(torch.ones(200, 3, 18), 0).fit
