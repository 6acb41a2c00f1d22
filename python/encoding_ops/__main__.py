"""The command line: ``python -m encoding_ops``."""

import argparse
import json
import re
import sys
from pathlib import Path

from encoding_ops import _library, compat
from encoding_ops._doctor import report
from encoding_ops.compat._generations import GENERATIONS
from encoding_ops.compat._project import Project, Version, root_above


def main() -> int:
    # Without abbreviations, which could claim the options of the program to run.
    parser = argparse.ArgumentParser(prog="python -m encoding_ops", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)

    summary = "compare the build with this machine, and run an operator on each device"
    doctor = commands.add_parser("doctor", help=summary, description=summary)
    doctor.add_argument("--json", action="store_true", help="print JSON instead of text")

    summary = "run an old project unedited, on our operators and today's libraries"
    usage = "%(prog)s [OPTION ...] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    run = commands.add_parser(
        "run", help=summary, description=summary, usage=usage, allow_abbrev=False
    )
    run.add_argument(
        "--written-for-torch",
        type=_version,
        metavar="X.Y",
        help="the torch whose defaults the project gets (default: what its extensions tell)",
    )
    run.add_argument(
        "--project",
        type=Path,
        metavar="FOLDER",
        help="the folder of the project's own files (default: the script's repository)",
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
    if arguments.project and not arguments.project.is_dir():
        parser.error(f"there is no folder {str(arguments.project)!r}")
    _library.load()  # for the doctor's sake, importing the package kept a failure to itself
    # Imported here, since they need the library.
    from encoding_ops import _run
    from encoding_ops.compat import _project_finder

    start = Path.cwd() if arguments.is_module else Path(program).resolve().parent
    project = Project.at(arguments.project or root_above(start), arguments.written_for_torch)
    _say_what_was_told(project)
    compat.install(encoding_generation=arguments.encoding_generation)
    _project_finder.install(project)
    if arguments.is_module:
        _run.run_module(program, its_arguments)
    else:
        _run.run_script(program, its_arguments, project)
    return 0


def _version(text: str) -> Version:
    if match := re.fullmatch(r"([0-9]+)\.([0-9]+)(\.[0-9]+)?", text):
        return int(match[1]), int(match[2])
    raise argparse.ArgumentTypeError(f"expected a version such as 1.0, got {text!r}")


def _say_what_was_told(project: Project) -> None:
    told = [
        f"{str(age.folder)!r} gets the defaults of torch {age.torch[0]}.{age.torch[1]}, since it "
        f"holds {str(age.telltale.relative_to(age.folder))!r}"
        for age in project.ages
        if age.telltale
    ]
    if told:
        print(f"encoding_ops: {'; '.join(told)}. See --written-for-torch.", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main())
