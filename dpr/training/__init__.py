"""Training and scoring on windows: Adam on the absolute error, averaged weights, early stopping."""

from dpr.training.distributed import is_leader, processes
from dpr.training.loop import History, train, train_further
from dpr.training.recipe import Recipe

__all__ = ["History", "Recipe", "is_leader", "processes", "train", "train_further"]
