import csv
import io
import sys
from xml.etree import ElementTree

import matplotlib
import matplotlib.pyplot as plt
import pytest
from matplotlib.text import Text

from pyg_fair_impute import GlobalMean
from pyg_fair_impute.names import FeatureNames
from pyg_fair_impute.report import audit
from tests.report.graphs import make_graph

SPECIAL_NAMES = ["<b>x</b>", "$a$", "=1+1", r"$\nope{$ é"]


@pytest.fixture(autouse=True)
def agg_backend():
    matplotlib.use("Agg")
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def special_names_report():
    """A report whose column names and group labels are markup in HTML, TeX or a spreadsheet."""
    data, truth = make_graph(num_groups=4)
    data.feature_names = FeatureNames(SPECIAL_NAMES)
    data.sens = [SPECIAL_NAMES[group] for group in data.sens]
    data.x[:, 0] = truth[:, 0]
    return audit(data, GlobalMean(epsilon=0.1, projection="once"))


@pytest.fixture(scope="module")
def large_report():
    data, truth = make_graph(640, 1433, 64)
    data.feature_names = FeatureNames(f"{'a long name ' * 9}\n{c}" for c in range(1433))
    data.x[:, :30] = truth[:, :30]
    return audit(data, GlobalMean(epsilon=0.1), x_true=truth)


def parse_html(html):
    return ElementTree.fromstring(html.replace("<br>", "<br/>"))


def test_names_are_escaped_in_html(special_names_report):
    page = parse_html(special_names_report._repr_html_())
    columns, groups = ({row[0].text for row in body} for body in page.iter("tbody"))
    assert (columns, groups) == ({"<b>x</b> *", *SPECIAL_NAMES[1:]}, set(SPECIAL_NAMES))
    assert not list(page.iter("b"))
    assert "mathjax_ignore" in page.get("class")
    assert special_names_report.to_html().isascii()


def test_name_of_a_moved_column_is_escaped_in_html():
    data = make_graph(num_columns=1)[0]
    data.feature_names = FeatureNames(SPECIAL_NAMES[:1])
    page = parse_html(audit(data, GlobalMean(epsilon=0, projection="once")).to_html())
    assert any("group: <b>x</b> (" in line for line in page.itertext())
    assert not list(page.iter("b"))


@pytest.mark.parametrize("by_group", [False, True])
def test_formulas_are_escaped_in_csv(special_names_report, by_group, tmp_path):
    special_names_report.to_csv(tmp_path / "audit.csv", by_group)
    with open(tmp_path / "audit.csv", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert {row["column"] for row in rows} == {name.replace("=", "'=") for name in SPECIAL_NAMES}
    assert not any(cell.startswith("=") for row in rows for cell in row.values())
    expected = special_names_report.to_frame(by_group)["largest_correction"].tolist()
    assert [float(row["largest_correction"]) for row in rows] == expected


def test_names_are_not_typeset_in_plots(special_names_report):
    svg = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        special_names_report.plot().savefig(svg, format="svg")
    texts = [node.text for node in ElementTree.fromstring(svg.getvalue()).iter()]
    assert [texts.count(name) for name in SPECIAL_NAMES] == [2] * 4


def test_plotted_values_match_the_frames(special_names_report):
    gap_axes, rate_axes, error_axes = special_names_report.plot().axes
    frame = special_names_report.to_frame()
    x_by_label = {line.get_label(): line.get_xdata().tolist() for line in gap_axes.lines}
    assert x_by_label["filled, no ε"] == frame["gap_without_epsilon"].tolist()
    assert x_by_label["ε not met"] + x_by_label["with ε"] == frame["gap_with_epsilon"].tolist()
    by_group = special_names_report.to_frame(by_group=True)
    assert rate_axes.images[0].get_array().flatten().tolist() == by_group["missing_rate"].tolist()
    assert (
        error_axes.lines[0].get_ydata().tolist()
        == special_names_report.error_curve()["error"].tolist()
    )


def test_plot_shows_why_the_curve_is_undefined():
    figure = audit(make_graph(rates=(0.0, 0.0))[0], GlobalMean()).plot()
    assert any("MaskFeatures" in text.get_text() for text in figure.findobj(Text))


def test_plot_without_matplotlib_names_the_extra(special_names_report, monkeypatch):
    monkeypatch.delitem(sys.modules, "pyg_fair_impute.report.plots", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ModuleNotFoundError, match=r"pyg-fair-impute\[plot\]"):
        special_names_report.plot()


@pytest.mark.slow
def test_large_report_is_truncated(large_report):
    lines = str(large_report).splitlines()
    assert len(lines) < 80
    assert max(map(len, lines)) <= 100
    assert "20 of 1,433 columns, worst first:" in lines
    assert [len(body) for body in parse_html(large_report._repr_html_()).iter("tbody")] == [20, 20]
    assert [len(body) for body in parse_html(large_report.to_html()).iter("tbody")] == [1433, 64]


@pytest.mark.slow
def test_no_labels_overlap_in_a_large_plot(large_report, monkeypatch):
    # Each point of the curve takes 10 s.
    monkeypatch.setattr("pyg_fair_impute.report.report._NUM_CURVE_POINTS", 1)
    figure = large_report.plot()
    figure.draw_without_rendering()
    gap_axes, _, rate_axes, _ = figure.axes
    for labels in (
        gap_axes.get_yticklabels(),
        rate_axes.get_yticklabels(),
        rate_axes.get_xticklabels(),
    ):
        boxes = [label.get_window_extent() for label in labels]
        assert len({label.get_text() for label in labels}) in (20, 64)
        assert all(box.count_overlaps(boxes) == 1 for box in boxes)
