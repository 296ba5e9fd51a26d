"""Kills, signals, a full disk, damage and divergence, each caused for real."""

import contextlib
import os
import resource
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import mtf_embed
from mtf_embed import UsageError
from mtf_embed.storage.checkpoints import list_steps, read_weights
from tests import corpora
from tests.harness import assert_all_close
from tools import kill_and_resume


@contextlib.contextmanager
def start_training(directory, *flags):
    """Yields the process once it has made a step."""
    command = [sys.executable, "-m", "mtf_embed", "train", f"--model_dir={directory}", *flags]
    with subprocess.Popen([*command, "--steps=1000000"], stderr=subprocess.PIPE, text=True) as job:
        try:
            assert any("validation perplexity" in line for line in job.stderr)
            yield job
        finally:
            job.kill()


def test_killed_runs_end_with_the_uninterrupted_weights(tmp_path):
    assert kill_and_resume.measure_resume_differences(tmp_path, kills=3) == [0.0] * 3


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, -15)])
def test_signal_saves_and_exits(number, status, trained, language_model_dir, text_file, tmp_path):
    flags = corpora.to_flags({"validate_every": 301, "save_every": 10**6})
    with start_training(trained, f"--valid_file={text_file}", *flags) as job:
        job.send_signal(number)
        log = job.stderr.read()
        assert job.wait() == status
    step = list_steps(trained / "checkpoints")[0]
    assert step > 300
    assert f"step {step} is saved" in log
    baseline = shutil.copytree(language_model_dir, tmp_path / "whole")
    mtf_embed.train(baseline, steps=step)
    assert_all_close(
        read_weights(trained / "checkpoints"), read_weights(baseline / "checkpoints"), 0
    )


def test_one_process_writes_while_others_may_read(trained, text_file):
    flags = corpora.to_flags({"validate_every": 301, "save_every": 1, "keep_checkpoints": 1})
    with start_training(trained, f"--valid_file={text_file}", *flags):
        with pytest.raises(UsageError, match="Another process is writing"):
            mtf_embed.train(trained)
        steps = []
        while len(set(steps)) < 10:
            steps.append(mtf_embed.load(trained).step)
            time.sleep(0.01)
    assert steps == sorted(steps)


def test_full_disk_keeps_the_last_good_checkpoint(trained):
    before, limits = (
        sorted(os.listdir(trained / "checkpoints")),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    # Python ignores SIGXFSZ, so a write past this size fails as on a full disk.
    resource.setrlimit(resource.RLIMIT_FSIZE, (6_000, limits[1]))
    try:
        with pytest.raises(UsageError, match="Could not save step 301; earlier ones are intact"):
            mtf_embed.train(trained, steps=301, keep_checkpoints=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(os.listdir(trained / "checkpoints")) == before
    assert mtf_embed.load(trained).step == 300


@pytest.mark.parametrize(
    ("part", "damage"),
    [
        ("index.json", lambda content: content[:40]),
        ("index.json", lambda content: content.replace(b'"tokens_read": 1', b'"tokens_read": 2')),
        ("embedding_0/c.0.0", lambda content: content[:999]),
        ("embedding_0/c.0.0", lambda content: bytes(len(content))),
        ("embedding_0/c.0.0", lambda content: None),
    ],
)
def test_damaged_checkpoint_is_named_and_the_one_before_is_used(part, damage, trained, caplog):
    mtf_embed.train(trained, steps=302)
    expected = read_weights(trained / "checkpoints")
    path = trained / "checkpoints/step-302" / part
    damaged = damage(path.read_bytes())
    path.unlink() if damaged is None else path.write_bytes(damaged)
    assert mtf_embed.load(trained).step == 300
    assert "damaged checkpoint" in caplog.text
    assert "step-302" in caplog.text
    mtf_embed.train(trained)
    assert_all_close(read_weights(trained / "checkpoints"), expected, 0)


def test_divergence_stops_before_it_replaces_good_weights(trained):
    with pytest.raises(UsageError, match="not finite"):
        mtf_embed.train(trained, steps=400, learning_rate=1e30, save_every=1, keep_checkpoints=1)
    assert all(np.isfinite(x).all() for x in read_weights(trained / "checkpoints").values())
    assert np.isfinite(mtf_embed.load(trained).score(["the cat"])[0]["log_prob"])
