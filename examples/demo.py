"""Print each imputer's error and risk, with and without ε, for unequal missing rates."""

import argparse
import os

from pyg_fair_impute import (
    FeaturePropagation,
    GlobalMean,
    GraphRegularization,
    MaskFeatures,
    NeighborMean,
    datasets,
    metrics,
)

DATA_ROOT = os.environ.get("PYG_FAIR_IMPUTE_DATA", "data")
GRAPHS = {
    "synthetic": datasets.two_group_sbm,
    "german": lambda: datasets.GermanCredit(DATA_ROOT)[0],
    "recidivism": lambda: datasets.Recidivism(DATA_ROOT)[0],
    "credit": lambda: datasets.CreditDefaulter(DATA_ROOT)[0],
}
IMPUTER_CLASSES = GlobalMean, NeighborMean, FeaturePropagation, GraphRegularization


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graph", nargs="?", default="synthetic", type=str.lower, choices=GRAPHS)
    parser.add_argument("--epsilon", default=0.025, type=float)
    args = parser.parse_args()

    truth = GRAPHS[args.graph]()
    masked = MaskFeatures({0: 0.3, 1: 0.7}, seed=0)(truth)
    print(f"{args.graph}: {truth.num_nodes:,} nodes; group 0 misses 30% and group 1 misses 70%")
    print(f"The complete data has a risk of {metrics.discrimination_risk(truth):.3f}.\n")
    print(f"{'':24}{'no ε':>16}{f'ε = {args.epsilon:g}':>18}")
    print(f"{'':24}" + f"{'error':>9}{'risk':>7}  " * 2)
    for imputer_class in IMPUTER_CLASSES:
        line = f"{imputer_class.__name__:24}"
        for epsilon in None, args.epsilon:
            filled = imputer_class(epsilon=epsilon)(masked)
            error = metrics.reconstruction_error(filled, truth.x)
            line += f"{error:9.3f}{metrics.discrimination_risk(filled):7.3f}  "
        print(line)
    print("\nerror: ‖x − truth‖ / ‖truth‖. risk: the largest gap between the groups' means.")


if __name__ == "__main__":
    main()
