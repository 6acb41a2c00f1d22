"""Times the operators beside their peers, after checking each result."""

import argparse

import torch

import bench_correlation
import bench_detection
import bench_encoding
import bench_interpolation
import bench_syncbn
import encoding_ops
import scaling
import scaling_cases
import summary
from saved import DEVICES, FAMILIES, Results, Runs, add_saving_arguments, cpu_model, file_name

TABLES = {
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
    return f"{cpu_model()}, {CPU_THREADS} threads, torch {torch.__version__}"


def parse_arguments() -> argparse.Namespace:
    has_gpu = torch.cuda.is_available() and encoding_ops.build_info()["cuda"] is not None
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("--family", choices=FAMILIES, help="default: all")
    parser.add_argument("--device", choices=DEVICES, default="cuda" if has_gpu else "cpu")
    parser.add_argument(
        "--scaling",
        action="store_true",
        help="instead, compare our time and memory with those at ten times the size",
    )
    add_saving_arguments(parser)
    args = parser.parse_args()
    if args.device == "cuda" and not has_gpu:
        parser.error("--device cuda needs a GPU and a library built with CUDA")
    return args


def run_family(family: str, args: argparse.Namespace, machine: str) -> Results:
    results = Results(machine, args.commit)
    path = args.output / file_name(family, args.device, args.scaling)
    if args.scaling:
        tables = [scaling.growth_table(scaling_cases.CASES[family](), args.device)]
    else:
        tables = TABLES[family](args.device)
    for table in tables:
        print(table.markdown(), flush=True)
        results.tables.append(table)
        results.save(path)  # after each table, so that a run that is cut short keeps what it has
    print(f"saved {path}\n")
    return results


def main() -> None:
    args = parse_arguments()
    torch.manual_seed(0)
    torch.set_num_threads(CPU_THREADS)
    machine = describe_machine(args.device)
    print(machine, end="\n\n")
    runs: Runs = {
        (family, args.device): run_family(family, args, machine)
        for family in ([args.family] if args.family else FAMILIES)
    }
    summaries = [summary.growth] if args.scaling else [summary.overview, summary.shortfalls]
    print("## Summary\n", *(summarise(runs) for summarise in summaries), sep="\n")


if __name__ == "__main__":
    main()
