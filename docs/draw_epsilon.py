"""Draw docs/epsilon.png, the README's figure of the effect of ε on one column."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from pyg_fair_impute import FeaturePropagation, MaskFeatures, metrics
from pyg_fair_impute.datasets import two_group_sbm

RATES = {0: 0.4, 1: 0.7}
PANELS = {"Filled with no ε": None, "epsilon=0.3": 0.3, "epsilon=0": 0}

if __name__ == "__main__":
    masked = MaskFeatures(RATES, seed=0)(two_group_sbm(20_000, num_features=1))
    figure, panels = plt.subplots(1, 3, figsize=(10, 2.5), layout="constrained")
    for axes, (title, epsilon) in zip(panels, PANELS.items(), strict=True):
        data = FeaturePropagation(epsilon=epsilon)(masked)
        for (group, rate), color in zip(RATES.items(), ("#0072B2", "#E69F00"), strict=True):
            values = data.x[data.sens == group, 0]
            label = f"Group {group}: {rate:.0%} missing"
            bins = np.linspace(-3.5, 4, 50)
            axes.hist(values, bins, density=True, alpha=0.55, color=color, label=label)
            axes.axvline(values.mean(), color=color)
        axes.set(title=f"{title}: gap {metrics.discrimination_risk(data):.2f}", yticks=[])
        axes.spines[["left", "right", "top"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.savefig(Path(__file__).with_name("epsilon.png"), dpi=90)
