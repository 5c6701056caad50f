"""The model to train, and the options that the papers leave unspecified."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace

from torch.nn import Module

from pyg_fair_impute.data import checks
from pyg_fair_impute.nn import ENCODERS
from pyg_fair_impute.nn.nifty import check_fraction

MODELS = (
    "linear",
    "mlp",
    "gcn",
    "sage",
    "gat",
    "sign",
    "trees",
    *(f"{family}-{kind}" for family in ("nifty", "plain") for kind in ENCODERS),
)

ModelFactory = Callable[[int, int], Module]


@dataclass(frozen=True)
class Recipe:
    """A model with options. It is accepted wherever a model's name is.

    Args:
        model: A name in ``MODELS``, or a function that builds a PyG model from the numbers of
            columns and classes. Such a model is trained like ``"gcn"``, and called as
            ``model(x, edge_index)``, with undirected edges and any ``edge_weight``.
        max_epochs: By default 10,000, or 1,000 for ``"nifty-…"`` and ``"plain-…"``. For
            ``"trees"`` it counts the rounds of boosting.
        standardize: Scale each column to mean 0 and standard deviation 1, so that the result does
            not depend on its units. Both statistics are computed over all nodes.
        similarity_weight: NIFTY's λ.

    Example:
        >>> from pyg_fair_impute.datasets import two_group_sbm
        >>> from pyg_fair_impute.evaluation import evaluate
        >>> recipe = Recipe("nifty-gin", similarity_weight=0.3, max_epochs=5)
        >>> evaluate(two_group_sbm(200), recipe).epochs
        5
    """

    model: str | ModelFactory
    _: KW_ONLY
    max_epochs: int | None = None
    standardize: bool = True
    similarity_weight: float = 0.6

    def __post_init__(self) -> None:
        if isinstance(self.model, Module):
            raise ValueError(
                "Each seed trains a separate model: pass a function that builds one from the "
                f"numbers of columns and classes (got a {type(self.model).__name__} already built)"
            )
        if not callable(self.model):
            checks.check_choice("model", self.model, *MODELS)
        if self.max_epochs is not None:
            checks.check_integer("max_epochs", self.max_epochs, 1)
        check_fraction("similarity_weight", self.similarity_weight)


Model = str | ModelFactory | Recipe


def to_recipe(model: Model, max_epochs: int | None = None) -> Recipe:
    """Return ``model`` as a ``Recipe``, with ``max_epochs`` overriding its limit unless None."""
    recipe = model if isinstance(model, Recipe) else Recipe(model)
    return recipe if max_epochs is None else replace(recipe, max_epochs=max_epochs)
