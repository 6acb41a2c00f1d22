"""The command line: ``python -m encoding_ops``."""

import argparse
import json
import sys
from pathlib import Path

from encoding_ops import _library, _run, compat
from encoding_ops._doctor import report
from encoding_ops.compat._generations import GENERATIONS


def main() -> int:
    # Without abbreviations, which could claim the options of the program to run.
    parser = argparse.ArgumentParser(prog="python -m encoding_ops", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)

    summary = "compare the build with this machine, and run an operator on each device"
    doctor = commands.add_parser("doctor", help=summary, description=summary)
    doctor.add_argument("--json", action="store_true", help="print JSON instead of text")

    summary = "run a program whose old imports, such as encoding.nn, resolve to our operators"
    usage = "%(prog)s [-h] [--encoding-generation GENERATION] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    run = commands.add_parser(
        "run", help=summary, description=summary, usage=usage, allow_abbrev=False
    )
    run.add_argument(
        "--encoding-generation",
        choices=GENERATIONS,
        help="which PyTorch-Encoding to behave as (default: that of your copy, or the newest)",
    )
    run.add_argument("-m", dest="is_module", action="store_true", help="the program is a module")
    run.add_argument("program", nargs=argparse.REMAINDER, help="the program and its arguments")

    arguments = parser.parse_args()
    return _run_program(run, arguments) if arguments.command == "run" else _examine(arguments)


def _examine(arguments: argparse.Namespace) -> int:
    findings = report.examine()
    print(json.dumps(findings, indent=2) if arguments.json else report.as_text(findings))
    return 0 if findings["ok"] else 1


def _run_program(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    if not arguments.program:
        parser.error("expected a script, or -m and a module")
    program, *its_arguments = arguments.program
    if not arguments.is_module and not Path(program).is_file():
        parser.error(f"there is no file {program!r}")
    _library.load()  # for the doctor's sake, importing the package kept a failure to itself
    compat.install(encoding_generation=arguments.encoding_generation)
    (_run.run_module if arguments.is_module else _run.run_script)(program, its_arguments)
    return 0


if __name__ == "__main__":
    sys.exit(main())
