"""Times each job beside the best of PyTorch's forms, on the same weights and tokens."""

import functools
import pathlib
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from mtf_embed.data.converters import get_converter
from mtf_embed.data.words import WordVocabulary
from mtf_embed.inference.generation import Generator
from mtf_embed.inference.generation_options import GenerationOptions
from mtf_embed.runtime.programs import read_program
from mtf_embed.special_tokens import END_ID, FIRST_ORDINARY_ID
from mtf_embed.steps.signatures import DecodeStep, TrainStep
from mtf_embed.storage.variables import SLOT_MARK, get_full_region, initialize_shards
from tools.benchmarks.flops import count_step_flops
from tools.benchmarks.models import bias_weights_to_zipf
from tools.benchmarks.shapes import get_token_counts, sample_zipf_ids
from tools.benchmarks.timing import Workload, run_benchmark
from tools.benchmarks.training import make_batch, make_features
from tools.gpu.jobs import NEW_TOKENS, PROMPT_LENGTH, Job

# A timed call starts this many steps, and then waits for the last.
STEPS_PER_CALL = 5


def _make_variables(job: Job, program_dir: pathlib.Path) -> dict[str, np.ndarray]:
    specs = read_program(program_dir, job.model, job.step).variables
    regions = {name: [get_full_region(spec.shape)] for name, spec in specs.items()}
    values = {k: v.popitem()[1] for k, v in initialize_shards(specs, regions, 0).items()}
    if isinstance(job.step, DecodeStep):
        bias_weights_to_zipf(values, get_token_counts(job.settings))
    return values


def _make_prompts(job: Job) -> np.ndarray:
    shape = [job.settings["batch_size"], PROMPT_LENGTH]
    return sample_zipf_ids(shape, sum(get_token_counts(job.settings)), FIRST_ORDINARY_ID)


def _repeat_steps(run_step: Callable[[], Any]) -> Workload:
    return lambda: float([run_step() for _ in range(STEPS_PER_CALL)][-1])


def set_up_mtf_embed(job: Job, program_dir: pathlib.Path, profile: bool) -> Workload:
    engine = job.create_engine(program_dir)
    run_step, variables = engine.get_compiled(job.step), _make_variables(job, program_dir)
    engine.set_variables({k: {get_full_region(v.shape): v} for k, v in variables.items()})
    if isinstance(job.step, DecodeStep):
        generator = Generator(engine, WordVocabulary([]), GenerationOptions(NEW_TOKENS, seed=0))
        rows = [
            get_converter(engine.config).convert_prompt([*x, END_ID]) for x in _make_prompts(job)
        ]

        def run_once() -> Any:
            generator.run(generations := generator.start(rows))
            assert all(len(generation.new_ids) == NEW_TOKENS for generation in generations)

        run_workload = run_once
    else:
        inputs = make_features(job.settings) | {"learning_rate": job.settings["learning_rate"]}
        inputs |= {"step": 0, "stop_signal": 0}

        def run_once() -> Any:
            inputs["step"] += 1
            return run_step(inputs)["loss"]

        print(f"  mtf_embed: first loss {float(run_once()):.4f}", flush=True)
        run_workload = _repeat_steps(run_once)
    if profile:
        from tools.gpu.profiling import profile_kernels

        kernels = profile_kernels(run_once)
        print(f"  {sum(x[1] for x in kernels):.2f} ms in {sum(x[2] for x in kernels):.0f} kernels")
        for name, milliseconds, count in kernels[:40]:
            print(f"  {milliseconds:8.3f} ms {count:5.0f}x {name[:70]}", flush=True)
    return run_workload


def set_up_pytorch(job: Job, program_dir: pathlib.Path) -> Workload:
    """Tries every form, and returns the fastest."""
    import torch

    from tools.gpu import torch_forms

    torch.set_default_device("cuda" if torch_forms.HAS_GPU else "cpu")
    weights = {k: v for k, v in _make_variables(job, program_dir).items() if SLOT_MARK not in k}
    is_decoding = isinstance(job.step, DecodeStep)
    if is_decoding:
        prompts = np.insert(_make_prompts(job), 0, END_ID, axis=1)
        forms = torch_forms.SamplingPeer(job.settings, weights, prompts, NEW_TOKENS).list_forms()
    else:
        peer = torch_forms.TrainingPeer(job.settings, weights, make_batch(job.settings))
        rate = job.settings["learning_rate"]
        forms = peer.list_step_forms(rate) if job.step == TrainStep() else peer.list_loss_forms()
    timed = []
    for name, set_up in forms.items():
        try:
            run_workload = set_up()
            first = "" if is_decoding else f", first loss {float(run_workload()):.4f}"
            run_workload = run_workload if is_decoding else _repeat_steps(run_workload)
            run_workload()
            started = time.perf_counter()
            run_workload()
        except Exception as error:  # A form may not support the device, or not fit in its memory.
            print(f"  PyTorch, {name}: failed with {error!r:.200}", flush=True)
            continue
        timed.append((seconds := time.perf_counter() - started, name, run_workload))
        print(
            f"  PyTorch, {name}: {1000 * seconds / _count_repeats(job):.2f} ms{first}", flush=True
        )
    torch.cuda.empty_cache()
    return min(timed)[2]


def _count_repeats(job: Job) -> int:
    return 1 if isinstance(job.step, DecodeStep) else STEPS_PER_CALL


def run_job(name: str, job: Job, program_dir: pathlib.Path, options: Any) -> str:
    """Returns the job's row of the table."""
    sides = {"mtf_embed": functools.partial(set_up_mtf_embed, job, program_dir, options.profile)}
    if not options.skip_pytorch:
        sides["PyTorch"] = functools.partial(set_up_pytorch, job, program_dir)
    ours, *peers = (x.seconds / _count_repeats(job) for x in run_benchmark(name, sides, 3).values())
    peer, mfu = min(peers, default=np.nan), ""
    if job.step == TrainStep():
        operations = count_step_flops(job.settings, make_batch(job.settings)["targets"])
        mfu = f"{operations / ours / options.peak_tflops / 1e12:.0%}"
    times = f"{1000 * ours:.2f} ms | {1000 * peer:.2f} ms | {peer / ours:.2f}x"
    return f"| {name} | {times} | {job.must}x | {job.goal}x | {mfu} |"
