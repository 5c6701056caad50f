"""The CUDA backend. It fuses the solver's iteration, and uses torch for everything else."""

from pyg_fair_impute.linalg.backends.triton.fused import FusedPCGState

create_pcg_state = FusedPCGState.from_system
