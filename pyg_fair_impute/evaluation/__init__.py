"""Model training, evaluation metrics and parameter sweeps."""

from pyg_fair_impute.evaluation.classifier import Classifier, Evaluation
from pyg_fair_impute.evaluation.recipe import MODELS, Recipe
from pyg_fair_impute.evaluation.store import read_sweep
from pyg_fair_impute.evaluation.summary import summarize
from pyg_fair_impute.evaluation.sweeps import sweep
from pyg_fair_impute.evaluation.synthetic import Synthetic
from pyg_fair_impute.evaluation.training import evaluate, train

__all__ = [
    "MODELS",
    "Classifier",
    "Evaluation",
    "Recipe",
    "Synthetic",
    "evaluate",
    "read_sweep",
    "summarize",
    "sweep",
    "train",
]
