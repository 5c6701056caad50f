"""The audit: the effect of an imputer and its fairness correction on each column and group."""

from pyg_fair_impute.report.audit import audit
from pyg_fair_impute.report.report import AuditReport

__all__ = ["AuditReport", "audit"]
