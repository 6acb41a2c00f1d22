"""The command line: ``python -m encoding_ops``."""

import argparse
import json
import sys

from encoding_ops._doctor import report


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m encoding_ops")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "compare the build with this machine, and run an operator on each device"
    doctor = commands.add_parser("doctor", help=summary, description=summary)
    doctor.add_argument("--json", action="store_true", help="print JSON instead of text")
    arguments = parser.parse_args()

    findings = report.examine()
    print(json.dumps(findings, indent=2) if arguments.json else report.as_text(findings))
    return 0 if findings["ok"] else 1


if __name__ == "__main__":
    sys.exit(main())
