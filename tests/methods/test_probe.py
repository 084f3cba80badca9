"""The probe's arithmetic."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_dropaut.methods.head_start.probe import SHRINKAGE, cross_validated_scores, fit_probe, log_prior, merit_of

seeds = st.integers(0, 10_000)


def sample(seed, classes=4, signal=1.0):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(80) % classes
    centres = signal * torch.randn(classes, 6, generator=generator, dtype=torch.float64)
    return centres[labels] + torch.randn(80, 6, generator=generator, dtype=torch.float64), labels


@given(seeds, st.integers(2, 8))
def test_it_is_bayes_rule_for_gaussians_that_share_a_covariance(seed, classes):
    features, labels = sample(seed, classes)
    means = torch.stack([features[labels == label].mean(0) for label in range(classes)])
    within = (features - means[labels]).T.cov(correction=0)
    covariance = within.lerp(within.trace() / 6 * torch.eye(6, dtype=torch.float64), SHRINKAGE)
    densities = torch.distributions.MultivariateNormal(means, covariance).log_prob(features[:, None])
    torch.testing.assert_close(fit_probe(features, labels, classes)(features).softmax(1), densities.softmax(1))


@given(seeds, st.floats(1e-3, 1e3), st.floats(-100, 100))
def test_the_scores_ignore_the_units_and_the_origin_of_the_features(seed, factor, shift):
    features, labels = sample(seed)
    moved = factor * (features + shift)
    torch.testing.assert_close(fit_probe(moved, labels, 4)(moved), fit_probe(features, labels, 4)(features))


@given(seeds)
def test_a_class_without_rows_gets_no_weights(seed):
    probe = fit_probe(*sample(seed), 5)
    assert not probe.weight[4].any()
    assert probe.bias[4] == 0


def test_noise_is_seldom_taken_for_evidence_and_a_signal_always_is():
    def is_clear(seed, signal):
        features, labels = sample(seed, signal=signal)
        merit = merit_of(cross_validated_scores(features, labels, 4), labels)
        return merit.gain > 2 * merit.error

    assert sum(is_clear(seed, 0.0) for seed in range(100)) <= 2
    assert all(is_clear(seed, 1.5) for seed in range(20))


@given(seeds)
def test_the_prior_keeps_a_real_imbalance_and_little_of_a_samples_noise(seed):
    labels = torch.randint(100, (500,), generator=torch.Generator().manual_seed(seed))
    assert log_prior(labels, 100).std() < 0.5 * labels.bincount(minlength=100).log1p().std()
    mostly_one = torch.cat([labels, torch.zeros(4500).long()])
    assert 0.87 < log_prior(mostly_one, 100)[0].exp() < 0.91
