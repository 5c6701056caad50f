"""Fill a large x with its columns split across processes, and save it as a checkpoint.

torchrun --nproc-per-node 2 examples/impute_distributed.py graph/ filled/ --epsilon 0.025
"""

import argparse
import os
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch_geometric.data import Data

from pyg_fair_impute import FeaturePropagation, distributed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "graph", type=Path, help="a directory with x.npy, edge_index.npy and, for ε, sens.npy"
    )
    parser.add_argument("out", type=Path, help="a new directory for the checkpoint")
    parser.add_argument("--epsilon", type=float)
    parser.add_argument("--backend", choices=["gloo", "nccl"], default="gloo")
    args = parser.parse_args()
    if args.out.exists():
        parser.error(f"{args.out} exists already: remove it, or name a new directory")

    if args.backend == "nccl":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(args.backend)
    data = Data(x=np.load(args.graph / "x.npy", mmap_mode="r"))
    data.edge_index = torch.from_numpy(np.load(args.graph / "edge_index.npy"))
    if args.epsilon is not None:
        data.sens = torch.from_numpy(np.load(args.graph / "sens.npy"))

    filled = distributed.impute(data, FeaturePropagation(epsilon=args.epsilon))
    checkpoint.save({"x": filled.x, "missing_mask": filled.missing_mask}, checkpoint_id=args.out)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
