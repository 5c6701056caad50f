"""The Credit Defaulter benchmark."""

import pandas as pd

from pyg_fair_impute.datasets.base import TableDataset, get_source_url


class CreditDefaulter(TableDataset):
    """A graph of 30,000 credit card holders, with 12 features and 1,635,712 undirected edges.

    ``y`` is 1 for no default in the next month, and ``sens`` is 1 for the youngest 9%. The table
    is Yeh and Lien's, as processed by Ustun and others. The graph follows Agarwal, Lakkaraju and
    Zitnik (UAI 2021), but has about 15% more edges than published results count: pass their list
    as ``edges`` to compare with those. The arguments are those of :class:`TableDataset`.

    ``Single`` is dropped. For the edges, the four amounts and ``TotalMonthsOverdue`` are scaled to
    unit standard deviation, and the threshold is 0.7. Papers count edges plus half the nodes, which
    gives 1,650,712 here against their 1,436,858. No scaling that was tried gives their count.

    Example:
        >>> data = CreditDefaulter("data")[0]
        >>> data.x.shape
        torch.Size([30000, 12])
    """

    name = "credit"
    url = get_source_url(name)
    sha256 = "5d7a93f25a09dd1648c78b5e0c6a883ca832ee88259d89dfe1062e8c848bfe5d"
    label_name = "NoDefaultNextMonth"
    sens_name = "Age"
    dropped_columns = ("Single",)
    threshold = 0.7

    def _scale_for_distance(self, table: pd.DataFrame) -> pd.DataFrame:
        unscaled = table.filter(regex="Amount|TotalMonthsOverdue")
        return table.assign(**((unscaled - unscaled.mean()) / unscaled.std()))
