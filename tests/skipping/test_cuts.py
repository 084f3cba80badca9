"""The functions that shorten a row. Clustering is checked against the same steps taken one token at a time."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from hf_dropaut.skipping import cuts
from hf_dropaut.skipping.slots import all_slots

TOKENS, WIDTH = 14, 16
seeds, prefixes, counts = st.integers(0, 2**32), st.integers(0, 2), st.integers(4, TOKENS)


def clustered(x, log_needs, count, prefix):
    slots = all_slots(x, None)
    return cuts.cluster(x, slots, log_needs, cuts.room_for(slots, (count, TOKENS), 1, prefix))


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

    short, slots = clustered(row[None], needs.log()[None], count, prefix)
    assert sorted(slots.positions[0, :prefix].tolist()) == list(range(prefix))
    assert slots.sizes.sum() == TOKENS
    assert_close(slots.lengthen(short)[0], expected)


@given(seeds, prefixes, counts, st.sampled_from([0.0, 1.0]))
def test_a_row_of_copies_loses_nothing_whatever_the_needs(seed, prefix, count, spread):
    generator = torch.Generator().manual_seed(seed)
    originals = torch.randn(count, WIDTH, generator=generator)
    copies = torch.randint(prefix, count, (TOKENS - prefix,), generator=generator)
    x = torch.cat([originals[:prefix], originals[copies]])[None]
    short, slots = clustered(x, spread * torch.randn(1, TOKENS, generator=generator), count, prefix)
    assert_close(slots.lengthen(short), x)


def test_a_blank_row_stays_blank():
    x = torch.zeros(1, TOKENS, WIDTH)
    assert not clustered(x, torch.zeros(1, TOKENS), 4, 1)[0].any()


@given(seeds, st.sampled_from(["pool", "merge"]), st.integers(1, TOKENS), counts)
def test_joining_keeps_the_number_of_tokens_and_their_sum(seed, method, length, count):
    generator = torch.Generator().manual_seed(seed)
    x, needs = torch.randn(1, TOKENS, WIDTH, generator=generator), torch.randn(1, TOKENS, generator=generator)
    slots = all_slots(x, torch.arange(TOKENS)[None] < length)
    short, slots = cuts.CUTS[method](x, slots, needs, cuts.room_for(slots, (count, TOKENS), 2, 1))
    assert slots.sizes.sum() == length
    assert_close(slots.sizes[0] @ short[0], x[0, :length].sum(0))


@pytest.mark.parametrize("method", ["merge", "cluster"])
def test_long_rows_are_compared_in_pieces_with_the_same_result(method, monkeypatch):
    x, needs = torch.randn(1, 1200, 8), torch.randn(1, 1200)
    slots = all_slots(x, None)
    room = cuts.room_for(slots, (3, 4), 8, 1)
    with torch.profiler.profile(profile_memory=True) as profile:
        in_pieces = cuts.CUTS[method](x, slots, needs, room)[0]
    assert max(event.self_cpu_memory_usage for event in profile.events()) <= 4 * 512**2
    monkeypatch.setattr(cuts, "_MOST_PAIRS", math.inf)
    assert_close(cuts.CUTS[method](x, slots, needs, room)[0], in_pieces)


def test_on_cuda_widths_are_rounded_up_and_no_row_keeps_more():
    x, needs = torch.randn(2, 100, WIDTH), torch.randn(2, 100)
    slots = all_slots(x, None)
    exact, rounded = (
        cuts.merge(x, slots, needs, cuts.room_for(slots, (1, 2), 8, 1, rounds=on)) for on in (False, True)
    )
    assert rounded[0].shape[1] == 64
    assert_close(rounded[1].lengthen(rounded[0]), exact[1].lengthen(exact[0]))
