"""Stream an x that exceeds the process's memory limit, and print the risk of the result."""

import re
import resource
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from pyg_fair_impute import FeaturePropagation
from pyg_fair_impute.distributed import stream
from tests.support.graphs import make_random_graph
from tests.support.oracles import compute_risk

if __name__ == "__main__":
    directory = Path(sys.argv[1])
    data = make_random_graph(40_000, 16, degree=8)
    imputer = FeaturePropagation(epsilon=0.01, projection="once")
    expected = imputer(data).x
    x = np.lib.format.open_memmap(directory / "x.npy", "w+", "f4", (40_000, 2048), True)
    for start in range(0, 2048, 16):
        x[:, start : start + 16] = data.x.numpy()
    data.x = x

    used_bytes = 1024 * int(re.search(r"VmData:\s+(\d+)", Path("/proc/self/status").read_text())[1])
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (used_bytes + x.nbytes // 2, hard_limit))
    with pytest.raises(MemoryError):
        np.array(x)
    result = stream(data, imputer, directory / "filled")
    # The oracle can hang under the limit.
    resource.setrlimit(resource.RLIMIT_DATA, (soft_limit, hard_limit))

    torch.testing.assert_close(result.x[:, -16:], expected)
    print(compute_risk(result.x[:, 1000:1016], data.sens).max().item())
