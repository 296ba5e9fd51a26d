"""The choice of engine, devices and hosts, with mocked hardware."""

import json
import types

import jax
import pytest

from mtf_embed import Config, UsageError
from mtf_embed.runtime import devices, selection
from mtf_embed.runtime.distributed import DistributedOptions, find_distributed_options
from mtf_embed.runtime.selection import Runtime


@pytest.fixture
def add_gpus(monkeypatch):
    def add(count, compute_capability="9.0"):
        gpu = types.SimpleNamespace(platform="gpu", compute_capability=compute_capability)
        monkeypatch.setattr(devices, "has_gpu", lambda: True)
        monkeypatch.setattr(devices, "require_libraries", lambda platform: None)
        monkeypatch.setattr(jax, "local_devices", lambda backend: [gpu] * count)

    return add


def describe(runtime):
    return runtime._engine_name, runtime._layout.axes, runtime._dtype, runtime._backend


@pytest.mark.parametrize(
    ("capability", "settings", "expected"),
    [
        ("9.0", {}, ("xla", {"batch": 4}, "bfloat16", "cuda")),
        ("9.0", {"mesh_shape": "model:2"}, ("xla", {"model": 2}, "bfloat16", "cuda")),
        ("7.5", {}, ("xla", {"batch": 4}, "float32", "generic")),
        (
            "9.0",
            {"devices": "cpu", "activation_dtype": "float32"},
            ("placement", {}, "float32", "cpu"),
        ),
    ],
)
def test_gpus_select_the_xla_engine(capability, settings, expected, add_gpus):
    add_gpus(4, capability)
    assert describe(Runtime(Config(**settings), True)) == expected


def test_mesh_larger_than_the_gpus_is_refused(add_gpus):
    add_gpus(2)
    with pytest.raises(UsageError, match="8 devices, but there are 2 GPU devices"):
        Runtime(Config(mesh_shape="batch:8"), True)


@pytest.mark.parametrize("has_triton", [False, True])
def test_unusable_gpu_names_the_install_command(has_triton, monkeypatch):
    def refuse(backend):
        raise RuntimeError(f"Unknown backend {backend}")

    monkeypatch.setattr(devices, "has_gpu", lambda: True)
    monkeypatch.setattr(devices.importlib.util, "find_spec", lambda name: has_triton)
    monkeypatch.setattr(jax, "local_devices", refuse)
    with pytest.raises(UsageError, match=r'pip install "\.\[gpu\]".*devices = "cpu"'):
        Runtime(Config(), True)


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({}, {"tpu": "local"}, r'pip install "\.\[tpu\]"'),
        ({}, {"tpu": "my-pod"}, "run the command on every TPU host"),
        ({"devices": "cpu"}, {"tpu": "local"}, "can't be combined"),
        ({"engine": "placement", "devices": "gpu"}, {}, "runs on a CPU"),
        ({"engine": "placement"}, {"program_dir": "programs"}, "neither several hosts nor"),
        ({}, {"distributed": DistributedOptions("127.0.0.1:1", 2, 2)}, "process_index from 0"),
    ],
)
def test_conflicting_options_are_refused(settings, options, message, monkeypatch):
    monkeypatch.setattr(devices.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UsageError, match=message):
        Runtime(Config(**settings), True, **options)


def test_tpu_local_joins_the_pod_and_uses_every_device(monkeypatch):
    options, hosts = [], types.SimpleNamespace(count=4)
    monkeypatch.setattr(devices, "require_libraries", lambda platform: None)
    monkeypatch.setattr(selection, "Hosts", lambda cluster: options.append(cluster) or hosts)
    monkeypatch.setattr(jax, "devices", lambda name: [types.SimpleNamespace(platform=name)] * 16)
    assert describe(Runtime(Config(), True, "local")) == ("xla", {"batch": 16}, "bfloat16", "tpu")
    assert options == [DistributedOptions()]
    with pytest.raises(UsageError, match="4 devices, but there are 16 TPU devices"):
        Runtime(Config(mesh_shape="batch:4"), True, "local")


TF_CONFIG = {
    "cluster": {"worker": ["b:2", "c:3"], "chief": ["a:1"]},
    "task": {"type": "worker", "index": 1},
}


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"TF_CONFIG": json.dumps(TF_CONFIG)}, DistributedOptions("a:1", 3, 2)),
        ({"SLURM_STEP_NUM_TASKS": "4"}, DistributedOptions()),
        ({"SLURM_NTASKS": "4"}, None),  # A batch script that has not called srun.
    ],
)
def test_environment_names_the_hosts_of_training_only(environment, expected, monkeypatch):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert find_distributed_options(DistributedOptions(), "cpu", is_training=True) == expected
    assert find_distributed_options(DistributedOptions(), "cpu", is_training=False) is None
    assert (
        find_distributed_options(DistributedOptions(process_count=1), "cpu", is_training=True)
        is None
    )


def test_malformed_tf_config_is_refused(monkeypatch):
    monkeypatch.setenv("TF_CONFIG", '{"cluster": {}}')
    with pytest.raises(UsageError, match="TF_CONFIG must look like"):
        Runtime(Config(), True)
