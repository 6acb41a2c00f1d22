"""Times the operators beside their peers, after checking each result."""

import argparse
from collections.abc import Iterable
from pathlib import Path

import torch

import encoding_ops
from harness import random_shapes, scaling
from harness.benchmark import scaling_cases_of, tables_of
from harness.saved import (
    DEVICES,
    FAMILIES,
    SHAPES,
    Results,
    Runs,
    add_saving_arguments,
    cpu_model,
    file_name,
)
from harness.table import Table
from reporting import summary
from reporting.markdown import table_markdown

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
    parser.add_argument(
        "--shapes",
        nargs="*",
        metavar="OPERATOR",
        help="instead, time random problems of these operators; default: all",
    )
    add_saving_arguments(parser)
    args = parser.parse_args()
    if args.device == "cuda" and not has_gpu:
        parser.error("--device cuda needs a GPU and a library built with CUDA")
    if args.shapes and (unknown := set(args.shapes) - random_shapes.makers().keys()):
        parser.error(f"--shapes has no operator {', '.join(sorted(unknown))}")
    return args


def run(tables: Iterable[Table], path: Path, results: Results) -> Results:
    for table in tables:
        print(table_markdown(table), flush=True)
        results.tables.append(table)
        results.save(path)  # after each table, so that a run that is cut short keeps what it has
    print(f"saved {path}\n")
    return results


def run_family(family: str, args: argparse.Namespace, machine: str) -> Results:
    if args.scaling:
        tables = iter([scaling.growth_table(scaling_cases_of(family), args.device)])
    else:
        tables = tables_of(family, args.device)
    path = args.output / file_name(family, args.device, args.scaling)
    return run(tables, path, Results(machine, args.commit))


def main() -> None:
    args = parse_arguments()
    torch.manual_seed(0)
    torch.set_num_threads(CPU_THREADS)
    machine = describe_machine(args.device)
    print(machine, end="\n\n")
    if args.shapes is not None:
        tables = random_shapes.tables(args.device, args.shapes)
        path = args.output / file_name(SHAPES, args.device)
        shapes: Runs = {(SHAPES, args.device): run(tables, path, Results(machine, args.commit))}
        print("## Summary\n")
        print(summary.random_shapes(shapes), summary.random_shapes_behind(shapes), sep="\n")
        return
    families = [args.family] if args.family else FAMILIES
    runs: Runs = {
        (family, args.device): run_family(family, args, machine)
        for family in families
        if not args.scaling or any(scaling_cases_of(family))
    }
    print("## Summary\n")
    if args.scaling:
        print(summary.growth(runs))
    else:
        print(summary.operators(runs, args.device), summary.losses(runs), sep="\n")


if __name__ == "__main__":
    main()
