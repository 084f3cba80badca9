"""A plot shows what happened, at its true size, or is left out."""

import math

import pytest
import torch
from matplotlib.figure import Figure

from hf_dropaut.cli.reporting.plots import draw_plots


@pytest.fixture
def drawn(monkeypatch, tmp_path):
    """Draw, and return each figure by the stem of its file."""

    def draw(history=None, unit_rates=None):
        figures = {}
        monkeypatch.setattr(Figure, "savefig", lambda figure, path: figures.update({path.stem: figure}))
        draw_plots(tmp_path, history or {}, unit_rates or {}, unit_rates or {}, {})
        return figures

    return draw


def legend_of(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def test_only_sites_whose_units_differ_are_drawn_and_at_their_true_size(drawn):
    flat = {"embeddings": torch.linspace(0.098, 0.103, 8)}
    assert "unit_rates" not in drawn(unit_rates=flat)
    (axes,) = drawn(unit_rates=flat | {"head": torch.linspace(0.09, 0.11, 8)})["unit_rates"].axes
    assert [label.get_text() for label in axes.get_yticklabels()] == ["head"]
    assert axes.collections[0].get_segments()[0][:, 0] == pytest.approx([0.09, 0.11])
    assert axes.get_xlim()[0] == 0


def test_a_model_that_drops_nothing_has_no_plots_of_its_dropout(drawn):
    history = {"rates": [{"step": step, "sites": {"head": 0.0}} for step in (1, 2)]}
    assert drawn(history, {"head": torch.zeros(8)}) == {}


def test_a_legend_lists_only_what_is_drawn(drawn):
    history = {
        "losses": [{"step": 1, "loss": 0.7, "held_out_loss": math.nan}],
        "rates": [
            {"step": step, "sites": {"a": step / 10, "b": step / 10 + 1e-4, "off.token": 0.0}} for step in (1, 2)
        ],
        "best": {"step": 1},
    }
    figures = drawn(history)
    assert legend_of(figures["rates"]) == ["element dropout (mean and range of 2 sites)", "chosen epoch"]
    assert [label.split()[0] for label in legend_of(figures["loss"])] == ["training", "chosen"]
    assert figures["loss"].axes[0].lines[0].get_marker() == "."  # a line through one point would not show
