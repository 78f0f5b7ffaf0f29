"""Every code block of the README, run as a reader would run it."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text(encoding="utf-8")
BLOCKS = re.findall(r"^```(\w*)\n(.*?)^```$", README, re.DOTALL | re.MULTILINE)


def list_code_blocks(language):
    return [code for kind, code in BLOCKS if kind == language]


def test_every_block_has_a_tested_language():
    assert {kind for kind, _ in BLOCKS} == {"python", "sh"}
    assert README.count("```") == 2 * len(BLOCKS)


def test_python_blocks_fit_the_trial(capsys):
    namespace = {}
    for code in list_code_blocks("python"):
        exec(code, namespace)
    assert "A+B vs control" in capsys.readouterr().out
    lor = namespace["pr"].summary(namespace["idata"]).loc["lor[A+B]"]
    # The table's own log odds ratio, which the default priors hardly move.
    assert lor["mean"] == pytest.approx(1.302, abs=5 * lor["sd"] / lor["ess_bulk"] ** 0.5)


def test_quickstart_shows_the_gain_from_centring(capsys):
    runpy.run_path(str(ROOT / "examples" / "quickstart.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "risk_difference" in printed
    assert float(re.search(r"centring gives ([\d.]+) times", printed)[1]) > 4


def test_links_lead_to_files():
    targets = re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", README)
    assert targets
    assert [target for target in targets if not (ROOT / target).exists()] == []


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("git") or os.name != "posix", reason="needs git and sh")
@pytest.mark.parametrize(
    "command", list_code_blocks("sh"), ids=lambda command: command.split('"')[1]
)
def test_shell_block_works_in_a_fresh_clone(command, tmp_path):
    clone = tmp_path / "clone"
    subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    subprocess.run(command, shell=True, cwd=clone, env=environment, check=True, timeout=1800)
