import pandas as pd
import pytest
import torch

from pyg_fair_impute.linalg.segments import Segments


@pytest.mark.parametrize("width", [1, 16, 21])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_summary_matches_pandas(width, dtype, backend):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(200, width, generator=generator, dtype=dtype)
    skip = torch.rand(200, width, generator=generator) < 0.4
    index = torch.randint(3, (200,), generator=generator)
    segments = Segments.from_index(index.to(backend), 4)
    summary = segments.summarize(x.masked_fill(skip, torch.nan).to(backend), skip.to(backend))
    expected = pd.DataFrame(x.double().masked_fill(skip, torch.nan).numpy()).groupby(index.numpy())
    for actual, statistic in zip(summary, ["count", "sum", "min", "max"], strict=True):
        torch.testing.assert_close(
            actual[:3].cpu(), torch.tensor(expected.agg(statistic).values).double()
        )
    assert not summary.size[3].any()
    assert not summary.range[3].any()
