"""Time the command on a CSV file with 20 columns and 10% missing cells. Not for Windows."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import format_ratio, print_header, print_row


def write_table(path, row_count):
    """Write a CSV file with 13 numeric and 6 text columns, driven by 3 latent factors."""
    rng = np.random.default_rng(0)
    sex = rng.integers(2, size=row_count)
    factors = rng.normal(size=(row_count, 3)) + 0.3 * sex[:, None]
    table = {}
    for column_index, weights in enumerate(np.random.default_rng(1).normal(size=(19, 3))):
        values = factors @ weights + rng.normal(size=row_count)
        if column_index < 13:
            column = pd.Series(np.exp(values / 3) * 100).round(column_index % 3)
        else:
            column = pd.qcut(values, (2, 3, 5, 8, 15, 40)[column_index - 13], labels=False)
            column = "kind " + pd.Series(column).astype(str)
        table[f"c{column_index}"] = column.mask(rng.random(row_count) < 0.1)
    pd.DataFrame(table).assign(sex=np.where(sex, "f", "m")).to_csv(path, index=False)


def measure_command(directory, row_count):
    """Return the command's seconds and peak MB, including interpreter startup."""
    input_path = Path(directory, "in.csv")
    subprocess.run(
        [sys.executable, "-m", "benchmarks.command", input_path, str(row_count)], check=True
    )
    command = [sys.executable, "-m", "pyg_fair_impute", input_path, Path(directory, "out.csv")]
    start = time.perf_counter()
    child = subprocess.Popen([*command, "--sens", "sex"], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit("The command failed")
    return time.perf_counter() - start, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


if __name__ == "__main__":
    # A child's peak memory starts at its parent's, so a separate process writes the table.
    if len(sys.argv) > 1:
        sys.exit(write_table(sys.argv[1], int(sys.argv[2])))
    with tempfile.TemporaryDirectory() as directory:
        measure_command(directory, 2000)  # Compiles the kernels.
        print_header("The command, with --sens", "Rows", "Seconds", "Peak MB")
        results = {
            row_count: measure_command(directory, row_count)
            for row_count in (1000, 100_000, 1_000_000)
        }
    for row_count, (seconds, peak_mb) in results.items():
        print_row(f"{row_count:,}", f"{seconds:.0f}", f"{peak_mb:,.0f}")
    print_row(
        "Ten times the rows", *map(format_ratio, np.divide(results[1_000_000], results[100_000]))
    )
