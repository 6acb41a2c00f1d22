"""The results of a run, where they came from, and their files."""

import argparse
import json
import re
import subprocess
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from harness.table import Row, Table

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "benchmarks" / "results"
MODELS = "models"
FAMILIES = ("syncbn", "encoding", "correlation", "detection", "interpolation", "deformable", MODELS)
SHAPES = "shapes"  # the random problems of all families are saved together
DEVICES = {"cuda": "GPU", "cpu": "CPU"}


@dataclass
class Results:
    machine: str
    commit: str | None
    tables: list[Table] = field(default_factory=list)

    @staticmethod
    def load(path: Path) -> "Results":
        saved = json.loads(path.read_text())
        tables = [
            Table(**table | {"rows": [Row(**row) for row in table["rows"]]})
            for table in saved["tables"]
        ]
        return Results(saved["machine"], saved["commit"], tables)

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(asdict(self, dict_factory=_without_empty), indent=1) + "\n")

    def origin(self) -> str:
        return self.machine + (f", at commit `{self.commit}`" if self.commit else "")


def _without_empty(fields: list[tuple[str, object]]) -> dict[str, object]:
    return {name: value for name, value in fields if value != {}}


Runs = dict[tuple[str, str], Results]  # by family and device


def file_name(family: str, device: str, scaling: bool = False) -> str:
    return f"{family}{'-scaling' * scaling}-{device}.json"


def load_runs(scaling: bool = False, families: Sequence[str] = FAMILIES) -> Runs:
    keys = [(family, device) for device in DEVICES for family in families]
    paths = {key: RESULTS / file_name(*key, scaling) for key in keys}
    return {key: Results.load(path) for key, path in paths.items() if path.exists()}


def add_saving_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output", type=Path, default=Path("build/bench"), help="the folder for the JSON files"
    )
    parser.add_argument(
        "--commit", default=current_commit(), help="recorded with the results; default: ask git"
    )


def current_commit() -> str | None:
    """New results and pages do not make it dirty. None outside a repository."""

    def git(*arguments: str) -> str:
        command = ["git", "-C", str(ROOT), *arguments]
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()

    try:
        changes = git("status", "--porcelain", "--", ":!benchmarks/results", ":!docs", ":!*.md")
        return git("rev-parse", "--short", "HEAD") + "-dirty" * bool(changes)
    except (OSError, subprocess.CalledProcessError):
        return None


def cpu_model() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return model[1] if model else "a CPU"
