"""Prints what importing encoding_ops adds to importing torch: the median of new processes."""

import statistics
import subprocess
import sys

PROCESSES = 15
PROGRAM = """
import time, torch
start = time.perf_counter()
import encoding_ops
print(time.perf_counter() - start)
"""

if __name__ == "__main__":
    command = [sys.executable, "-c", PROGRAM]
    seconds = [float(subprocess.check_output(command)) for _ in range(PROCESSES)]
    print(f"{1000 * statistics.median(seconds):.1f} ms")
