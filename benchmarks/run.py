"""Times the operators beside their peers, after checking each result."""

import argparse
import dataclasses
import json
import re
from pathlib import Path

import torch

import bench_correlation
import bench_detection
import bench_encoding
import bench_interpolation
import bench_syncbn
import encoding_ops

FAMILIES = {
    "syncbn": bench_syncbn.tables,
    "encoding": bench_encoding.tables,
    "correlation": bench_correlation.tables,
    "detection": bench_detection.tables,
    "interpolation": bench_interpolation.tables,
}
CPU_THREADS = 2


def describe_machine(device: str) -> str:
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{model[1] if model else 'a CPU'}, {CPU_THREADS} threads, torch {torch.__version__}"


def main() -> None:
    has_gpu = torch.cuda.is_available() and encoding_ops.build_info()["cuda"] is not None
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("--family", choices=FAMILIES, help="default: all")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if has_gpu else "cpu")
    parser.add_argument(
        "--output", type=Path, default=Path("build/bench"), help="folder for FAMILY-DEVICE.json"
    )
    args = parser.parse_args()
    if args.device == "cuda" and not has_gpu:
        parser.error("--device cuda needs a GPU and a library built with CUDA")

    torch.manual_seed(0)
    torch.set_num_threads(CPU_THREADS)
    machine = describe_machine(args.device)
    print(machine, end="\n\n")
    args.output.mkdir(parents=True, exist_ok=True)
    for family in [args.family] if args.family else FAMILIES:
        path = args.output / f"{family}-{args.device}.json"
        tables = []
        for table in FAMILIES[family](args.device):
            print(table.markdown(), flush=True)
            tables.append(dataclasses.asdict(table))
            # After each table, so that a run that is cut short keeps what it has.
            path.write_text(json.dumps({"machine": machine, "tables": tables}, indent=1) + "\n")
        print(f"saved {path}")


if __name__ == "__main__":
    main()
