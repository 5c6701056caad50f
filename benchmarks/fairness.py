"""Measure the time that ε, more groups and bounds add, at 50% missing."""

from functools import partial

import torch

from benchmarks import harness, workloads
from benchmarks.harness import (
    format_mean_ratio,
    format_ms,
    format_ratio,
    print_header,
    print_row,
    time_interleaved,
)
from pyg_fair_impute import FeaturePropagation


def report_epsilon_cost(device):
    print_header("ε = 0 over no ε", "Graph", "No ε, ms", '`"match"`', '`"once"`', '`"each_step"`')
    option_sets = (
        {},
        *({"epsilon": 0, "projection": name} for name in ("match", "once", "each_step")),
    )
    ratios = []
    for name, build_graph in workloads.STANDARD.items():
        data = workloads.mask_graph(build_graph(), 0.5, device=device)
        imputers = [
            FeaturePropagation(max_shift=torch.inf, infeasible="closest", **options)
            for options in option_sets
        ]
        unconstrained_ms, *constrained_ms = time_interleaved(
            *(partial(imputer, data) for imputer in imputers)
        )
        ratios.append([duration / unconstrained_ms for duration in constrained_ms])
        print_row(name, format_ms(unconstrained_ms), *map(format_ratio, ratios[-1]))
    print_row("Geometric mean", "", *map(format_mean_ratio, zip(*ratios, strict=True)))


def report_fit_cost(device):
    print_header("A fit over a call, at ε = 0", "Graph", "Call, ms", "Fit")
    imputer, ratios = FeaturePropagation(epsilon=0, infeasible="closest"), []
    for name, build_graph in workloads.STANDARD.items():
        data = workloads.mask_graph(build_graph(), 0.5, device=device)
        call_ms, fit_ms = time_interleaved(partial(imputer, data), partial(imputer.fit, data))
        ratios.append(fit_ms / call_ms)
        print_row(name, format_ms(call_ms), format_ratio(ratios[-1]))
    print_row("Geometric mean", "", format_mean_ratio(ratios))


def report_group_cost(device):
    """Time 2, 8 and 64 groups, formed from one column's quantiles so that they differ."""
    columns = "Groups", '`"match"`, ms', '`"once"`, ms', "With `bounds`", '`"each_step"`, ms'
    print_header("Groups and bounds, on Credit with ε = 0", *columns)
    credit = workloads.STANDARD["Credit"]()
    rank = credit.x[:, 2].argsort(stable=True).argsort()
    build_imputer = partial(FeaturePropagation, epsilon=0, infeasible="closest")
    shifts = build_imputer(projection="once"), build_imputer(projection="once", bounds=(0, 1))
    imputers = build_imputer(), *shifts, build_imputer(projection="each_step", max_shift=torch.inf)

    def mask_with_groups(group_count):
        credit.sens = rank * group_count // len(rank)
        return workloads.mask_graph(credit, 0.5, device=device)

    for group_count in 2, 8, 64:
        data = mask_with_groups(group_count)
        match_ms, once_ms, bounded_ms, each_step_ms = time_interleaved(
            *(partial(imputer, data) for imputer in imputers)
        )
        print_row(
            group_count,
            format_ms(match_ms),
            format_ms(once_ms),
            format_ratio(bounded_ms / once_ms),
            format_ms(each_step_ms),
        )


if __name__ == "__main__":
    device = harness.create_parser(__doc__).parse_args().device
    report_epsilon_cost(device)
    report_fit_cost(device)
    report_group_cost(device)
