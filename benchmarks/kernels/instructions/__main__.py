"""`python -m benchmarks.kernels.instructions` prints the counts as JSON."""

import json

from benchmarks.kernels.instructions import cuda_kernels, triton_kernels

counts = triton_kernels.counts() | cuda_kernels.counts()
print(json.dumps({name: round(count, 1) for name, count in counts.items()}, indent=1))
