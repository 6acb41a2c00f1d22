"""The code in the manual's pages on old projects."""

import json
import re
import socket

from doc_samples import BLOCKS, run_shell, runs_sample
from repositories import write

OLD_SCRIPT = """
import json, os, sys
import spatial_correlation_sampler
os.write(1, (json.dumps(sys.argv[1:]) + "\\n").encode())  # in one piece, among the ranks
"""


def arguments_seen_by_old_scripts(code, folder):
    write(folder, dict.fromkeys(["train.py", "experiments/train.py"], OLD_SCRIPT))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    output = run_shell(code, cwd=folder, PET_MASTER_PORT=port)
    return sorted(map(json.loads, output.splitlines()))


@runs_sample("migration.md", "--epochs")
def test_running_old_code(code, tmp_path):
    assert arguments_seen_by_old_scripts(code, tmp_path) == [["--epochs", "80"]] * (1 + 1 + 4)


@runs_sample("migration.md", "--local_rank")
def test_passing_the_local_rank(code, tmp_path):
    expected = [[f"--local_rank={rank}"] for rank in range(4)]
    assert arguments_seen_by_old_scripts(code, tmp_path) == expected


def test_the_tutorial_prints_what_it_shows(tmp_path):
    page = "".join(block.code for block in BLOCKS if block.page == "tutorials/old-repository.md")
    assert "error of a warp" in page
    assert run_shell(page, cwd=tmp_path).splitlines() == re.findall(r"(?m)^# (.*)", page)
