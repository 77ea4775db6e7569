"""Time and peak memory of `dpr diagnose FILE`, from start to exit, on the reading benchmark's files.

python -m benchmarks.diagnose FOLDER > benchmarks/results/diagnose.jsonl
"""

import json
import resource
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.reading import alone, arguments, prepared


def measure(path: Path) -> dict[str, float]:
    start = time.perf_counter()
    command = [str(Path(sys.executable).with_name("dpr")), "diagnose", str(path), "--json"]
    summary = json.loads(subprocess.check_output(command))
    return {
        "rows": summary["rows"],
        "channels": summary["channels"],
        "seconds": round(time.perf_counter() - start, 2),
        "peak_mb": round(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6),
    }


if __name__ == "__main__":
    args = arguments(["small", "narrow", "wide"])
    for name in args.files:
        print(json.dumps({"file": name, **alone(measure, prepared(args.folder, name))}), flush=True)
