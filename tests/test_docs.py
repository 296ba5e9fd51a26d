"""Runs each page's `sh`, `python` and `gin` blocks in order, in an empty directory.

Each command runs in a new process. The estimator's runs in tests/estimator.

`console` blocks need an install, data or hardware of their own, and are not run.
"""

import importlib.metadata
import os
import pathlib
import re
import subprocess
import sys

import pytest

from mtf_embed.config import gin_loader

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def run_shell(script):
    path = f"{pathlib.Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(["bash", "-ec", script], check=True, env=os.environ | {"PATH": path})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_resolve(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(encoding="utf-8"), {}
    for target in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", text):
        assert (page.parent / target).exists(), target
    for language, code in re.findall(r"^```(sh|python|gin)\n(.*?)^```", text, re.M | re.S):
        if language == "sh":
            run_shell(code)
        elif language == "python":
            exec(code, names)
        else:
            path = tmp_path / re.match(r"# (\w+\.gin)", code)[1]
            path.write_text(code, encoding="utf-8")
            gin_loader.load_settings("", path)


def test_tensorboard_command_reads_a_run(language_model_dir):
    run_command = [pathlib.Path(sys.executable).with_name("tensorboard"), "--inspect"]
    assert "train/loss" in subprocess.check_output(
        [*run_command, "--logdir", language_model_dir], text=True
    )


def test_python_requirement_has_one_lower_bound():
    assert importlib.metadata.metadata("mtf_embed")["Requires-Python"] == ">=3.11"
