import functools
import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

from mtf_embed.kernels import attention, cross_entropy, triton_base, triton_cross_entropy
from tests.kernels.triton_backends import interpret_kernel
from tools.gpu.kernel_checks import CASES, TOLERANCES, measure_error

TPU_CASES = [name for name in CASES if "tail" not in name]
SMALLEST_SHARED_MEMORY = 99 * 1024  # Of any GPU from Ampere on.


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("name", CASES)
def test_portable_kernel_equals_reference(name, dtype):
    assert measure_error(CASES[name](), "cpu", dtype) < TOLERANCES[dtype]


def test_head_in_several_blocks_equals_reference(monkeypatch):
    monkeypatch.setitem(cross_entropy.MAX_BLOCK_ELEMENTS, "cpu", 1)
    case = CASES["narrow tail cross-entropy"](active_fraction=1)
    assert measure_error(case, "cpu", "float32") < TOLERANCES["float32"]


@pytest.mark.parametrize("name", CASES)
def test_interpreted_triton_kernel_equals_reference(name, monkeypatch):
    monkeypatch.setattr(triton_base, "launch", interpret_kernel)
    monkeypatch.setattr(triton_cross_entropy, "PROGRAM_COUNT", 24)
    assert measure_error(CASES[name](), "cuda", "float32") < TOLERANCES["float32"]


def test_triton_kernels_compile_for_hopper(request):
    names = ["windowed attention", "packed attention", "grouped matmul, large tiles"]
    names += [f"{kind} cross-entropy" for kind in ("head", "narrow tail", "wide tail")]
    printed = subprocess.check_output(
        [sys.executable, "-m", "tests.kernels.triton_backends", "90", "bfloat16", *names],
        cwd=request.config.rootpath,
        env=os.environ | {"TRITON_INTERPRET": "0"},
    )
    shared_bytes = json.loads(printed)
    assert len(shared_bytes) == 9
    assert max(shared_bytes.values()) <= SMALLEST_SHARED_MEMORY


@pytest.mark.parametrize("name", TPU_CASES)
def test_interpreted_tpu_kernel_equals_reference(name, monkeypatch):
    interpreted = functools.partial(attention.attend_with_splash, interpret=True)
    monkeypatch.setattr(attention, "attend_with_splash", interpreted)
    assert measure_error(CASES[name](), "tpu", "float32") < TOLERANCES["float32"]


@pytest.mark.parametrize("name", CASES)
def test_kernel_lowers_for_tpu(name):
    case = CASES[name]()
    operands = [jnp.asarray(x, "bfloat16") for x in case.operands]
    traced = jax.jit(functools.partial(case.run_kernel, backend="tpu")).trace(*operands)
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    has_static_mask = not name.startswith(("compressed", "relative"))
    assert ("splash" in text) == (("attention" in name or "window" in name) and has_static_mask)
    assert ("ragged_dot" in text) == ("grouped" in name)
