import pickle
from io import BytesIO

import pytest
import torch
from torch_geometric.data import Data

from pyg_fair_impute import (
    Fitted,
    GlobalMean,
    MarkCategorical,
    RegressionPropagation,
    TreePropagation,
)
from pyg_fair_impute.core.serialization import VERSION


def make_table(seed):
    """Return two numeric columns, an unmarked one-hot block, and a column of codes."""
    generator = torch.Generator().manual_seed(seed)
    sens = torch.arange(300) % 2
    numbers = torch.randn(300, 2, generator=generator) + 0.3 * sens[:, None]
    block, codes = torch.randint(3, (2, 300), generator=generator)
    x = torch.cat([numbers, torch.eye(3)[block], codes[:, None]], 1)
    missing = (torch.rand(300, 4, generator=generator) < 0.5)[:, [0, 1, 2, 2, 2, 3]]
    return MarkCategorical([5])(Data(x=x.masked_fill(missing, torch.nan), sens=sens))


def get_record(fitted):
    return fitted.__getstate__()["records"][None]


@pytest.mark.parametrize(
    "removed_keys",
    [
        ["stairs"],
        ["moves known"],
        ["stairs", "moves known"],
        ["uninformed map"],
        ["weights 2"],
        ["weights 5"],
        ["categories 2"],
        ["categories 5"],
        ["blocks"],
        ["groups"],
        ["grouped"],
        ["mean"],
        ["columns"],
        ["rest"],
    ],
    ids=" and ".join,
)
def test_a_record_that_lacks_an_entry_raises_instead_of_serving(removed_keys):
    fitted = RegressionPropagation(epsilon=0).fit(make_table(0))
    record = get_record(fitted)
    kept = {
        key: value
        for key, value in record.items()
        if key.removeprefix("joint/") not in removed_keys
    }
    assert len(kept) == len(record) - len(removed_keys)
    with pytest.raises(ValueError, match="fit again"):
        Fitted(fitted.transform, {None: kept})(make_table(1))


def test_an_unknown_entry_raises():
    fitted = GlobalMean().fit(make_table(0))
    with pytest.raises(ValueError, match="unknown entry 'rotation'"):
        Fitted(fitted.transform, {None: get_record(fitted) | {"rotation": 1}})


@pytest.mark.parametrize("imputer", [RegressionPropagation, TreePropagation])
def test_a_pickle_names_only_the_public_classes(imputer):
    fitted, class_names = imputer(epsilon=0).fit(make_table(0)), set()

    class RecordingUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("pyg_fair_impute"):
                class_names.add(name)
            return super().find_class(module, name)

    expected = fitted(make_table(1)).x
    restored = RecordingUnpickler(BytesIO(pickle.dumps(fitted))).load()
    assert class_names == {"Fitted", imputer.__name__}
    assert repr(restored) == repr(fitted)
    assert torch.equal(restored(make_table(1)).x, expected)


def test_a_pickle_from_a_newer_release_raises():
    state = GlobalMean().fit(make_table(0)).__getstate__() | {"version": VERSION + 1}
    with pytest.raises(ValueError, match="newer release"):
        Fitted.__new__(Fitted).__setstate__(state)
