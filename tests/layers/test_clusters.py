"""Clustering a row's tokens, against the same steps taken one token at a time."""

import math

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from hf_dropaut.layers.clusters import cluster
from hf_dropaut.layers.tokens import Kept

TOKENS, WIDTH = 14, 16
seeds, prefixes, counts = st.integers(0, 2**32), st.integers(0, 2), st.integers(4, TOKENS)


def clustered(x, log_needs, count, prefix):
    return cluster(x, Kept.whole(x, None), log_needs, torch.tensor([count]), prefix_tokens=prefix, width=count)


@given(seeds, prefixes, counts)
def test_peaks_are_kept_and_the_others_join_the_nearest_by_their_need(seed, prefix, count):
    generator = torch.Generator().manual_seed(seed)
    row, needs = torch.randn(TOKENS, WIDTH, generator=generator), torch.rand(TOKENS, generator=generator) + 0.01
    patches = range(prefix, TOKENS)

    def worth(token):
        gaps = [row[token].dist(row[other]) for other in patches if needs[other] > needs[token]]
        return needs[token].sqrt() * min(gaps, default=math.inf) ** 2

    peaks = sorted(patches, key=worth, reverse=True)[: count - prefix]
    host_of = {token: min(peaks, key=lambda peak: row[token].dist(row[peak])) for token in patches}
    expected = row.clone()
    for peak in peaks:
        members = [token for token in patches if host_of[token] == peak]
        shares = needs[members] / needs[members].sum()
        mean = shares @ row[members]
        expected[members] = mean / mean.norm() * (shares @ row[members].norm(dim=1))

    cut = clustered(row[None], needs.log()[None], count, prefix)
    assert cut.chosen[0, :prefix].tolist() == list(range(prefix))
    assert cut.kept.sizes.sum() == TOKENS
    assert_close(cut.kept.lengthen(cut.apply(row[None]))[0], expected)


@given(seeds, prefixes, counts, st.sampled_from([0.0, 1.0]))
def test_a_row_of_copies_loses_nothing_whatever_the_needs(seed, prefix, count, spread):
    generator = torch.Generator().manual_seed(seed)
    originals = torch.randn(count, WIDTH, generator=generator)
    copies = torch.randint(prefix, count, (TOKENS - prefix,), generator=generator)
    x = torch.cat([originals[:prefix], originals[copies]])[None]
    cut = clustered(x, spread * torch.randn(1, TOKENS, generator=generator), count, prefix)
    assert_close(cut.kept.lengthen(cut.apply(x)), x)


def test_a_blank_row_stays_blank():
    x = torch.zeros(1, TOKENS, WIDTH)
    assert not clustered(x, torch.zeros(1, TOKENS), 4, 1).apply(x).any()
