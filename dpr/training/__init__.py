"""Training: Adam on the absolute error, a running average of the weights, early stopping."""

from dpr.training.distributed import is_leader, processes
from dpr.training.loop import History, train
from dpr.training.recipe import Recipe
from dpr.training.seeds import seeded

__all__ = ["History", "Recipe", "is_leader", "processes", "seeded", "train"]
