"""The experiments of the DPR and PCR papers. `python -m benchmarks.papers --help` lists the commands.

`plan` says what a run and an experiment are, `catalogue` lists them, `worker` does them, `results` keeps
their records, and `page` turns those into tables. Each paper has a folder of its own.
"""
