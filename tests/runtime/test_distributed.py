"""Two processes on loopback, each with two CPU devices."""

import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time

import pytest

import mtf_embed
from mtf_embed.storage.checkpoints import list_steps, read_weights
from tests import corpora
from tests.harness import assert_all_close

# Each host has half of the table's 17 rows and, with the axes swapped, half of the batch.
SETTINGS = corpora.TINY | {"mesh_shape": "model:2,batch:2", "save_every": 2, "validate_every": 10}
STEPS = 60


@contextlib.contextmanager
def start_hosts(*arguments, module="tests.runtime.worker", use_tf_config=False, second_only=()):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    processes = []
    for index in 0, 1:
        cluster = {
            "cluster": {"worker": [address, "127.0.0.1:1"]},
            "task": {"type": "worker", "index": index},
        }
        flags = [
            f"--coordinator_address={address}",
            "--process_count=2",
            f"--process_index={index}",
        ]
        environment = {"TF_CONFIG": json.dumps(cluster)} if use_tf_config else {}
        command = [*arguments, *([] if use_tf_config else flags), *second_only * index]
        processes.append(
            subprocess.Popen(
                [sys.executable, "-m", module, *command],
                env=os.environ | environment | {"MAX_TABLE_ROWS": "9"},
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
        )
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def run_hosts(*arguments, **options):
    """Each host's output."""
    with start_hosts(*arguments, **options) as processes:
        results = [process.communicate(timeout=200) for process in processes]
        assert [process.returncode for process in processes] == [0, 0], results
    return [output for output, _ in results]


def wait_for_step(processes, directory, step):
    while max(list_steps(directory / "checkpoints"), default=-1) < step:
        assert processes[0].poll() is None, processes[0].stderr.read()
        time.sleep(0.002)


@pytest.fixture(scope="module")
def program_dir(tmp_path_factory, text_file):
    directory = tmp_path_factory.mktemp("compiled")
    return mtf_embed.compile(directory / "model", directory / "programs", text_file, **SETTINGS)


@pytest.fixture(scope="module")
def make_arguments(program_dir, text_file):
    files = [
        f"--train_file={text_file}",
        f"--valid_file={text_file}",
        f"--program_dir={program_dir}",
    ]
    return lambda directory, steps=STEPS: [
        *("train", f"--model_dir={directory}", f"--steps={steps}"),
        *files,
        *corpora.to_flags(SETTINGS),
    ]


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory, make_arguments):
    directory = tmp_path_factory.mktemp("uninterrupted")
    first, second = run_hosts(*make_arguments(directory))
    assert (json.loads(first)["steps"], second) == (STEPS, "")
    return directory


def test_hosts_that_shard_the_batch_equal_one_process(text_file, tmp_path):
    settings = corpora.TINY | {"steps": 5}
    flags = (
        f"--model_dir={tmp_path / 'two'}",
        f"--train_file={text_file}",
        *corpora.to_flags(settings),
    )
    summary, _ = run_hosts("train", *flags, module="mtf_embed", use_tf_config=True)
    alone = mtf_embed.train(tmp_path / "one", text_file, **settings)
    assert json.loads(summary)["loss"] == pytest.approx(alone["loss"], abs=1e-5)
    assert_all_close(*(read_weights(tmp_path / x / "checkpoints") for x in ("two", "one")))


def test_hosts_that_shard_the_table_equal_one_process(
    uninterrupted, program_dir, text_file, tmp_path
):
    mtf_embed.train(tmp_path, text_file, **SETTINGS, steps=STEPS, program_dir=program_dir)
    assert_all_close(*(read_weights(x / "checkpoints") for x in (uninterrupted, tmp_path)))
    flags = (
        f"--model_dir={uninterrupted}",
        f"--program_dir={program_dir}",
        f"--mesh_shape={SETTINGS['mesh_shape']}",
    )
    expected = mtf_embed.load(uninterrupted).generate(["the"], temperature=2.0, seed=1)
    outputs = run_hosts("generate", *flags, "--prompt=the", "--temperature=2", "--seed=1")
    assert outputs == [f"{expected[0]}\n"] * 2


@pytest.mark.parametrize("killed", [0, 1])
def test_killed_host_ends_the_run_and_the_command_resumes(
    killed, uninterrupted, make_arguments, tmp_path
):
    generator = random.Random(killed)
    for step in sorted(generator.sample(range(2, STEPS - 20, 8), 2)):
        with start_hosts(*make_arguments(tmp_path)) as processes:
            wait_for_step(processes, tmp_path, step)
            time.sleep(generator.uniform(0, 0.05))
            processes[killed].kill()
            processes[1 - killed].communicate(timeout=60)
            assert processes[1 - killed].returncode
    run_hosts(*make_arguments(tmp_path))
    for name in "checkpoints", "best":
        assert_all_close(read_weights(tmp_path / name), read_weights(uninterrupted / name), 0)


def test_preemption_of_one_host_saves_on_all(uninterrupted, make_arguments, tmp_path):
    with start_hosts(*make_arguments(tmp_path), "--gin_param=save_every=7") as processes:
        wait_for_step(processes, tmp_path, 7)
        processes[1].terminate()
        logs = [process.communicate(timeout=60)[1] for process in processes]
        assert [process.returncode for process in processes] == [-signal.SIGTERM] * 2, logs
    step = list_steps(tmp_path / "checkpoints")[0]
    assert all(f"step {step} is saved" in log for log in logs)
    assert 7 < step < STEPS
    run_hosts(*make_arguments(tmp_path))
    assert_all_close(*(read_weights(x / "checkpoints") for x in (tmp_path, uninterrupted)), 0)


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--seed=7", "different settings"), ("--valid_file=missing", "There is no file missing")],
)
def test_error_on_one_host_is_reported_on_both(flag, message, make_arguments, tmp_path):
    with start_hosts(*make_arguments(tmp_path), second_only=[flag]) as processes:
        for process in processes:
            assert message in process.communicate(timeout=60)[1]
            assert process.returncode == 1
