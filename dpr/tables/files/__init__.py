"""From a path to the cells in it. `load` is the way in."""
