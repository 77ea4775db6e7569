"""From a file to training windows.

`files` and `layout` find the cells, and `numbers` and `dates` read them. `times` and `forms` say which
columns are the time and which name a series. `steps` and `axis` put the rows on a grid, `stand_ins`
clears -9999 and the like, and `table` joins it all. `splits` and `windows` cut the result.
"""
