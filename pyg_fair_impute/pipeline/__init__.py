"""The steps of a call, as plain functions: read, estimate, constrain and write."""

from pyg_fair_impute.pipeline.config import PipelineConfig, Tags
from pyg_fair_impute.pipeline.constrain import apply_constraint
from pyg_fair_impute.pipeline.estimate import compute_estimate
from pyg_fair_impute.pipeline.inputs import Inputs
from pyg_fair_impute.pipeline.read import read_inputs
from pyg_fair_impute.pipeline.run import cast_result, compute_result, run_pipeline, write_result

__all__ = [
    "Inputs",
    "PipelineConfig",
    "Tags",
    "apply_constraint",
    "cast_result",
    "compute_estimate",
    "compute_result",
    "read_inputs",
    "run_pipeline",
    "write_result",
]
