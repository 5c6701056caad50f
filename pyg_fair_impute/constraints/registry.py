"""The values of the option ``projection``. Its check and its docs are derived from this table."""

from pyg_fair_impute.constraints.base import Projection
from pyg_fair_impute.constraints.energy.projection import EnergyProjection
from pyg_fair_impute.constraints.quantile.projection import QuantileProjection
from pyg_fair_impute.constraints.shift.projection import ShiftProjection

PROJECTIONS: dict[str, type[Projection]] = {
    "match": QuantileProjection,
    "once": ShiftProjection,
    "each_step": EnergyProjection,
}


def get_projection_names(has_dynamics: bool) -> list[str]:
    """Return the projections for a transform, depending on whether its estimate has dynamics."""
    return [name for name, cls in PROJECTIONS.items() if has_dynamics or not cls.uses_energy_norm]
