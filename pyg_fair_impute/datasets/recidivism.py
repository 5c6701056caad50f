"""The Recidivism benchmark."""

from pyg_fair_impute.datasets.base import TableDataset, get_source_url


class Recidivism(TableDataset):
    """A graph of 18,876 defendants released on bail, with 17 features and 311,870 undirected edges.

    ``y`` is the table's ``RECID``, and ``sens`` is 1 for white defendants. The table is Jordan and
    Freiburger's. The graph is that of Agarwal, Lakkaraju and Zitnik (UAI 2021). The arguments are
    those of :class:`TableDataset`. ``Bail`` is an alias of this class.

    The column ``TIME`` leaks the label: ``TIME > 0`` equals it on 99.4% of the rows. It is
    kept, as in the benchmark.

    For the edges, no column is scaled, and the threshold is 0.6.

    Example:
        >>> data = Recidivism("data")[0]
        >>> data.x.shape
        torch.Size([18876, 17])
    """

    name = "bail"
    url = get_source_url(name)
    sha256 = "11a7c62be2b7aed7cb069624789755d5f57acc8b69580564e2401b084e2d5faf"
    label_name = "RECID"
    sens_name = "WHITE"
    threshold = 0.6


Bail = Recidivism
