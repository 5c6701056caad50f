"""The German Credit benchmark."""

import pandas as pd

from pyg_fair_impute.datasets.base import TableDataset, get_source_url, scale_to_unit_range


class GermanCredit(TableDataset):
    """A graph of 1,000 German loan applicants, with 26 features and 21,742 undirected edges.

    ``y`` is 1 for a good customer, and ``sens`` is 1 for women. The table is from the
    UCI repository (Dua and Graff), as processed by Ustun and others. The graph is that of Agarwal,
    Lakkaraju and Zitnik, "Towards a Unified Framework for Fair and Stable Graph Representation
    Learning" (UAI 2021). The arguments are those of :class:`TableDataset`.

    ``OtherLoansAtStore`` and ``PurposeOfLoan`` are dropped. For the edges, ``LoanAmount``, ``Age``
    and ``LoanDuration`` are scaled to [−1, 1], and the threshold is 0.8. They match the published
    list edge for edge.

    Example:
        >>> data = GermanCredit("data")[0]
        >>> data.x.shape
        torch.Size([1000, 26])
    """

    name = "german"
    url = get_source_url(name)
    sha256 = "49cc549b1ca3f1650e3bdcd8cfce62313c763abfbcbf785d32b07fb76ae078ca"
    label_name = "GoodCustomer"
    sens_name = "Gender"
    sens_value = "Female"
    dropped_columns = ("OtherLoansAtStore", "PurposeOfLoan")
    threshold = 0.8

    def _scale_for_distance(self, table: pd.DataFrame) -> pd.DataFrame:
        return table.assign(
            **(2 * scale_to_unit_range(table[["LoanAmount", "Age", "LoanDuration"]]) - 1)
        )
