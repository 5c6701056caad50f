"""The options and output directory of one run of the command."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
from torch_geometric.data import Data

from pyg_fair_impute.datasets import CreditDefaulter, GermanCredit, Recidivism
from pyg_fair_impute.evaluation.grid import Dataset, Transform
from pyg_fair_impute.evaluation.papers.sizes import RunSize
from pyg_fair_impute.evaluation.sweeps import sweep

REAL_DATASETS = {dataset.name: dataset for dataset in (GermanCredit, Recidivism, CreditDefaulter)}
# The name of the ``--graph`` dataset, in sweep files and in file names.
USER_GRAPH = "own"
GRAPH_TITLES = {
    "german": "German",
    "bail": "Recidivism",
    "credit": "Credit",
    USER_GRAPH: "Your graph",
}
CUTS = ("argmax", "base_rate")


@dataclass(frozen=True)
class Run:
    """One run of the command.

    ``imputers`` are the user's, run in addition to the papers'. ``graph`` replaces the real graphs.
    """

    size: RunSize
    data_root: Path
    output_directory: Path
    device: str = "cpu"
    imputers: Mapping[str, Transform] = field(default_factory=dict)
    graph: Data | None = None

    def get_graph_names(self, *default_names: str) -> tuple[str, ...]:
        """Return ``default_names``, or only ``USER_GRAPH`` if the user passed a graph."""
        return default_names if self.graph is None else (USER_GRAPH,)

    def load_graph(self, name: str, include_sens: bool = False) -> Data:
        if name == USER_GRAPH:
            return self.graph
        return REAL_DATASETS[name](self.data_root, include_sens=include_sens)[0]

    def run_sweep(
        self,
        name: str,
        datasets: Mapping[str, Dataset],
        imputers: Mapping[str, Transform | None],
        **options: Any,
    ) -> pd.DataFrame:
        """Call :func:`sweep` with the file ``<name>.jsonl`` in the output directory."""
        path = self.output_directory / f"{name}.jsonl"
        return sweep(path, datasets, imputers, projection="once", device=self.device, **options)

    def write_report(self, name: str, *blocks: str) -> None:
        """Write ``blocks`` to ``<name>.md`` in the output directory, and print them."""
        text = "\n\n".join(blocks) + "\n"
        (self.output_directory / f"{name}.md").write_text(text, encoding="utf-8")
        print(text)
