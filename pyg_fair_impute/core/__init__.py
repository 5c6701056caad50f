"""The values that the steps of the pipeline exchange, and the state that a fit stores."""

from pyg_fair_impute.core.estimate import Estimate, FixedIteration, Hessian
from pyg_fair_impute.core.groups import Groups
from pyg_fair_impute.core.problem import Problem
