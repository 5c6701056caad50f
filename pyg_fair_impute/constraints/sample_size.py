"""How many free entries a fit needs, for a correction to be learned from them alone."""

from torch import Tensor

# This many free entries suffice, however large the group is.
_MIN_SAMPLE_SIZE = 32
_MIN_POOL_SIZE = 256


def has_sufficient_sample(free_count: Tensor, group_size: Tensor | int) -> Tensor:
    """Return whether to fit. Fewer entries move the group's mean by about its standard error."""
    return (free_count > 0) & (
        (free_count >= _MIN_SAMPLE_SIZE) | (free_count.square() >= group_size)
    )


def has_sufficient_pool(free_count: Tensor, node_count: int) -> Tensor:
    """Return whether the free entries of all groups together show a column's distribution."""
    return (free_count > 0) & ((free_count >= _MIN_POOL_SIZE) | (10 * free_count >= node_count))
