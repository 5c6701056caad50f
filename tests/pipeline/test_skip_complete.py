"""``infeasible="skip_complete"``: only a column with no missing entry may miss ε."""

import pytest
import torch
from torch_geometric.data import Batch, Data

from pyg_fair_impute import GlobalMean, InfeasibleError, MarkCategorical, RegressionPropagation
from pyg_fair_impute.distributed import stream
from tests.support.graphs import nan
from tests.support.modes import call_transform, every_mode
from tests.support.oracles import compute_risk

every_projection = pytest.mark.parametrize("projection", ["match", "once"])


def make_table(seed=0, node_count=2000):
    """Return two numeric columns and a categorical one, which all differ by group.

    Only the first has missing entries.
    """
    sens = torch.arange(node_count) % 2
    x = torch.randn(node_count, 3, generator=torch.Generator().manual_seed(seed))
    x += 0.5 * sens[:, None]
    x[:, 2] = x[:, 2] > 0
    x[: node_count // 2, 0] = nan
    return MarkCategorical([2])(Data(x=x, sens=sens))


@every_mode
@every_projection
def test_complete_columns_are_unchanged_and_the_others_meet_epsilon(run, projection):
    data, imputer = make_table(), GlobalMean(epsilon=0.05, projection=projection)
    with pytest.raises(InfeasibleError) as exc_info:
        run(imputer, data)
    assert exc_info.value.columns == [1, 2]
    x = run(imputer.with_options(infeasible="skip_complete"), data).x
    assert torch.equal(x[:, 1:], data.x[:, 1:])
    # A fit's gap has a standard error of 0.03. Without the correction, the gap is 0.25.
    sampling_error = 1e-6 if run is call_transform else 0.09
    assert compute_risk(x, data.sens)[0] <= 0.05 + sampling_error


@every_mode
@every_projection
@pytest.mark.parametrize("column", [1, 2])
def test_an_infeasible_column_with_a_missing_entry_still_raises(run, projection, column):
    data = make_table()
    data.x[0, column] = nan
    with pytest.raises(InfeasibleError) as exc_info:
        run(GlobalMean(epsilon=0.05, projection=projection, infeasible="skip_complete"), data)
    assert exc_info.value.columns == [column]


def test_a_column_that_misses_entries_only_at_ungrouped_nodes_is_skipped():
    data = make_table()
    data.sens[:10], data.x[:10] = 9, nan
    x = GlobalMean(epsilon=0.05, infeasible="skip_complete", unknown_group=9)(data).x
    assert torch.equal(x[10:, 1:], data.x[10:, 1:])
    assert x.isfinite().all()


def test_batches_and_streams_skip_the_complete_columns_of_each_graph():
    graphs = [make_table(seed, 400) for seed in range(2)]
    graphs[1].x[:300, 1] = nan
    imputer = GlobalMean(epsilon=0.05, infeasible="skip_complete")
    batch, expected = Batch.from_data_list(graphs), torch.cat([imputer(g).x for g in graphs])
    torch.testing.assert_close(imputer(batch).x, expected)
    torch.testing.assert_close(stream(batch, imputer, block_columns=1).x, expected)
    assert compute_risk(expected[400:], graphs[1].sens)[1] <= 0.05 + 1e-6


def test_a_fit_applies_epsilon_to_the_filled_values_of_a_skipped_column():
    """The imputer recovers the group's shift from another column, so its estimates differ by it."""
    train_data, new_data = make_table(0, 4000), make_table(1, 4000)
    for data in train_data, new_data:
        data.x[:, 0] = data.x[:, 1] + 0.3 * data.x[:, 0].nan_to_num(0)
    new_data.x[:, 1] = nan
    gaps = [
        compute_risk(imputer.fit(train_data)(new_data).x, new_data.sens)[1]
        for imputer in (
            RegressionPropagation(),
            RegressionPropagation(epsilon=0.05, infeasible="skip_complete"),
        )
    ]
    # The standard error of a gap between two samples of 4,000 nodes is 0.045.
    assert gaps[1] <= 0.05 + 3 * 0.045 < 0.4 < gaps[0]
