"""From a file or a DataFrame to a clean table on a time grid.

`files` and `delimited_text` find the cells, and `numbers` and `dates` read them. `time_columns` and
`wide_and_long` say which columns are the time and which name a series. `frequency` and `time_grid` put the
rows on a grid, `sentinels` clears -9999 and the like, and `table` joins it all. `splits` says which rows
train and test, and `diagnostics` measures how non-stationary they are. None of this needs torch.
"""
