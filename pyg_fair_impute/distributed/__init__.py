"""Out-of-core and multi-process imputation. Columns are independent, so jobs split by column."""

from pyg_fair_impute.distributed.ranks import impute
from pyg_fair_impute.distributed.streams import stream

__all__ = ["impute", "stream"]
