"""Three public fairness benchmarks, and a synthetic graph."""

from pyg_fair_impute.datasets.base import TableDataset
from pyg_fair_impute.datasets.credit_defaulter import CreditDefaulter
from pyg_fair_impute.datasets.german_credit import GermanCredit
from pyg_fair_impute.datasets.recidivism import Bail, Recidivism
from pyg_fair_impute.datasets.sbm import two_group_sbm

__all__ = ["Bail", "CreditDefaulter", "GermanCredit", "Recidivism", "TableDataset", "two_group_sbm"]
