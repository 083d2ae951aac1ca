from types import SimpleNamespace

import pytest

from adaptlabel.evaluation.charts import plot_learning_curves

METRICS = SimpleNamespace(dice=80)
RESULT = SimpleNamespace(cases=[SimpleNamespace(initial=METRICS, corrected=METRICS)] * 2)
LONG_LABEL = "odes (" + ", ".join(f"fine_tuning.option_{number}=0.001" for number in range(8)) + ")"


@pytest.fixture(scope="module")
def figure():
    figure = plot_learning_curves({f"{number} {LONG_LABEL}": [RESULT] for number in range(4)})
    figure.draw_without_rendering()
    return figure


def test_long_labels_leave_panels_wide(figure):
    assert sum(panel.get_position().width for panel in figure.axes) > 0.6


def test_long_labels_fit_figure(figure):
    assert figure.legends[0].get_window_extent().y0 >= 0
