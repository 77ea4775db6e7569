"""From a file or a DataFrame to a clean table on a time grid. `table.as_table` takes three steps:

1. `cells.load_cells` gives the cells under their column names, with the times down the rows.
2. `layout.find_layout` looks at them and returns a `Layout`. Every guess about what they mean is made there.
3. `reading.read_by_layout` puts the values on the grid that the layout describes.

The packages `files`, `times`, `values` and `grid`, and the module `ids`, each hold one part of a layout: its
type, the rules that find it (`find_...`), and the code that reads by it. `splits` says which rows train and
test, and `diagnostics` measures how non-stationary they are. None of this needs torch.
"""
