"""The result of an audit."""

from collections.abc import Sequence
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyg_fair_impute.data.checks import check_integer, check_per_column
from pyg_fair_impute.metrics.leakage import MIN_GROUP_SIZE, compute_leakage, estimate_leakage_cost
from pyg_fair_impute.report import exports
from pyg_fair_impute.report.error_curve import ErrorCurve, NoCurveError, compute_error_curve
from pyg_fair_impute.report.findings import compute_findings
from pyg_fair_impute.report.rendering import render_html, render_text
from pyg_fair_impute.report.subject import AuditSubject
from pyg_fair_impute.report.summary import Leakage

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DEFAULT_MAX_ROWS = 20
_NUM_CURVE_POINTS = 6
# The leak is computed unasked up to these multiples of its cost on 30,000 nodes and 13 columns.
_MAX_LEAKAGE_COST_FOR_TEXT = 10
_MAX_LEAKAGE_COST_FOR_PLOT = 150


class AuditReport:
    """The result of :func:`audit`. It prints as text, and displays as HTML in a notebook.

    Columns that cannot meet ε come first, sorted by their remaining gap. The others follow, sorted
    by their gap without ε. Gaps and corrections are in each column's units. A categorical
    column or block has one row, whose gaps are the largest in any category's frequency.

    The first display computes :meth:`leakage`, unless that would take more than a few seconds, and
    warns if ε raises it. On a larger graph, call :meth:`leakage` first.
    """

    def __init__(self, subject: AuditSubject, truth: Tensor | None, seed: int) -> None:
        self._subject = subject
        self._truth = truth
        self._seed = seed
        self._findings = compute_findings(subject)

    @property
    def infeasible_columns(self) -> list[int]:
        """The indices in ``x`` of the columns that cannot meet ε, worst first."""
        return self._findings.column_order[: self._findings.num_unmet].tolist()

    @property
    def feasible_epsilon(self) -> list[float | str]:
        """An ε for each column of ``x``: the imputer's, increased only where it is infeasible."""
        return list(self._findings.feasible_epsilon)

    def __repr__(self) -> str:
        leakage = self._get_leakage_or_message(_MAX_LEAKAGE_COST_FOR_TEXT)
        return render_text(self._findings, leakage, _DEFAULT_MAX_ROWS)

    def _repr_html_(self) -> str:
        return self.to_html(_DEFAULT_MAX_ROWS)

    def to_html(self, max_rows: int | None = None) -> str:
        """Return the report as an HTML fragment, in ASCII.

        Args:
            max_rows: The maximum number of columns, and of groups, to list. By default, all.
        """
        if max_rows is not None:
            max_rows = check_integer("max_rows", max_rows, 1)
        leakage = self._get_leakage_or_message(_MAX_LEAKAGE_COST_FOR_TEXT)
        return render_html(self._findings, leakage, max_rows)

    def to_frame(self, by_group: bool = False) -> pd.DataFrame:
        """Return the metrics, with one row for each column of ``x``, worst first.

        An undefined metric is NaN: ``known_gap`` where fewer than two groups have a known value,
        and ``alpha`` for more than two groups or an imputer that is not one of the paper's.
        For a categorical column, ``category`` is the one with the largest gap without ε, and the
        group means are its frequencies. A fitted imputer's report has a ``standard_error`` too.

        - ``missing_rate`` and ``known_gap`` describe the input. ``gap_without_epsilon`` runs from
          the ``lowest_group`` to the ``highest_group``. Where ε is not ``met``,
          ``gap_with_epsilon`` is the minimum that can be reached, and ``cause`` says why.
        - A ``cause`` is ``"nothing missing"``, ``"known range"`` or ``"complete groups"`` if too
          few entries may change, which ``FairProjection(entries="all")`` fixes. ``"rounding"``
          requires an offset or a wider dtype, and the others name the option to relax.
        - ``against_known`` means that ε has shifted a group's filled mean by more than 0.25
          standard deviations, to the other side of the column's mean from its known values.
        - ``moved_fraction`` is the fraction of the filled entries that the groups changed, and is
          zero where ε does not bind. ``movement`` is the root mean square of that change over the
          filled entries, and ``residual_deviation`` that of the known values minus their
          leave-one-out estimates. ``movement_in_deviations`` is their ratio. A categorical column
          has only the first, and a ``FairProjection`` has no residuals.
        - ``largest_correction`` is the largest difference in one entry between the results without
          and with ε. It includes matching's change from an estimate to a known value, which is
          made even where ε does not bind. Compare it with ``known_range``.
        - ``out_of_range`` and ``out_of_range_without_epsilon`` count the values that lie outside
          the known range by more than 0.1% of it.
        - By group, the columns are ``nodes``, ``missing_rate``, ``known_mean``,
          ``mean_without_epsilon``, ``mean_with_epsilon``, ``filled_mean``, ``against_known``,
          ``largest_correction`` and ``out_of_range``.

        Args:
            by_group: Return one row for each column and group.
        """
        findings = self._findings
        build_frame = exports.build_group_frame if by_group else exports.build_column_frame
        return build_frame(findings, findings.column_names, findings.group_labels)

    def to_csv(self, path: str | PathLike[str], by_group: bool = False) -> None:
        """Write :meth:`to_frame` as CSV. A name such as ``=1+1`` is escaped with an apostrophe.

        Args:
            path: The file to write.
            by_group: Write one row for each column and group.
        """
        findings = self._findings
        build_frame = exports.build_group_frame if by_group else exports.build_column_frame
        column_names = [exports.escape_formula(name) for name in findings.column_names]
        group_labels = [exports.escape_formula(label) for label in findings.group_labels]
        frame = build_frame(findings, column_names, group_labels)
        if "category" in frame:
            frame["category"] = frame["category"].map(exports.escape_formula, na_action="ignore")
        frame.to_csv(path)

    def leakage(self) -> pd.Series:
        """Return ``metrics.group_leakage``, indexed by ``without_epsilon`` and ``with_epsilon``.

        The first call trains boosted trees for each.

        Raises:
            ValueError: If a group has fewer than four nodes.
        """
        return pd.Series(self._leakage, ["without_epsilon", "with_epsilon"], name="leakage")

    def error_curve(self, epsilons: Sequence[float] | None = None) -> pd.DataFrame:
        """Return the imputer's error at each ε. Only the correction is recomputed for each one.

        The error is the root mean square over the missing entries, in standard deviations of
        each column's known values. Without ``x_true`` it is estimated on known entries that are
        held out, which assumes that within a group and a column they are distributed like the
        missing ones. A column that the imputer exempts with ``inf`` stays exempt.

        Each group and column holds out about 10% as many entries as it has missing, in up to five
        solves. The correction is spread over them too, which makes it up to 10% smaller per entry.
        Every ε is scored on the same entries, so the differences between the errors are more
        precise than the errors themselves.

        Args:
            epsilons: In the imputer's ``epsilon_unit``. By default, seven values from 0 to the
                risk without ε, and the imputer's ε.

        Returns:
            The columns ``epsilon``, ``error``, ``standard_error`` (of the estimate; zero with
            ``x_true``) and ``unmet_columns``.

        Raises:
            ValueError: If there is no entry to measure the error on.
        """
        if epsilons is None:
            return pd.DataFrame(self._default_curve._asdict())
        checked = check_per_column("epsilons", epsilons, lambda value: value >= 0, "at least 0")
        return pd.DataFrame(self._compute_curve(np.array(checked, ndmin=1).tolist())._asdict())

    def plot(self, max_rows: int = _DEFAULT_MAX_ROWS) -> "Figure":
        """Plot the gaps without and with ε, the missing rates by group, and the error against ε.

        It requires the ``plot`` extra. The first call computes :meth:`error_curve` and
        :meth:`leakage`, the second only if it takes under about a minute.

        Args:
            max_rows: The maximum number of columns to plot, worst first.
        """
        max_rows = check_integer("max_rows", max_rows, 1)
        try:
            from pyg_fair_impute.report.plots import plot_report
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(
                "Plots need matplotlib: pip install 'pyg-fair-impute[plot]'", name=error.name
            ) from error
        curve: ErrorCurve | str
        try:
            curve = self._default_curve
        except NoCurveError as error:
            curve = str(error)
        leakage = self._get_leakage_or_message(_MAX_LEAKAGE_COST_FOR_PLOT)
        return plot_report(self._findings, curve, leakage, self._truth is None, max_rows)

    def _get_leakage_or_message(self, max_cost: float) -> Leakage:
        """Return the leakage, or a message if it is undefined or costs more than ``max_cost``."""
        findings = self._findings
        if findings.group_sizes.min() < MIN_GROUP_SIZE:
            return "A group is too small to measure the leak."
        cost = estimate_leakage_cost(findings.group_sizes, len(findings.column_names))
        is_cached = "_leakage" in vars(self)
        if cost > max_cost and not is_cached:
            return "Call leakage() first to show the leak here."
        return self._leakage

    @cached_property
    @torch.no_grad()
    def _leakage(self) -> tuple[float, float]:
        """The AUC without and with ε."""
        subject = self._subject
        uncorrected, _ = subject.shared_estimate.apply_epsilon(None)
        corrected, _ = subject.shared_estimate.apply_epsilon(subject.imputer.epsilon)
        auc_before = compute_leakage(uncorrected, subject.groups, subject.features, self._seed)
        if not self._findings.has_epsilon:
            return auc_before, auc_before
        return auc_before, compute_leakage(corrected, subject.groups, subject.features, self._seed)

    @cached_property
    def _default_curve(self) -> ErrorCurve:
        requested = self._findings.requested_epsilon
        has_limit = ~np.isinf(requested)
        gaps = self._findings.normalized_gaps
        gaps = gaps[(gaps > 0) & (has_limit | ~has_limit.any())]
        epsilons = {0.0}
        if len(gaps):
            # The error starts to rise near the median gap, which can be far below the largest.
            grid = np.geomspace(np.median(gaps) / 4, gaps.max(), _NUM_CURVE_POINTS)
            epsilons.update(grid.tolist())
        requested_values = set(requested[np.isfinite(requested)].tolist())
        if len(requested_values) == 1:
            epsilons |= requested_values
        return self._compute_curve(sorted(epsilons))

    def _compute_curve(self, epsilons: Sequence[float]) -> ErrorCurve:
        return compute_error_curve(self._subject, epsilons, self._truth, self._seed)
