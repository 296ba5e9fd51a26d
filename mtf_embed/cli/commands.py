"""Each command's flags, and the library call that it makes."""

import json
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from absl import flags

import mtf_embed
from mtf_embed.errors import UsageError

Line = str | Iterable[str]  # A long one comes in parts.

# Each flag's kind and help. A flag that is not given leaves the library's default.
FLAGS: dict[str, tuple[Callable[..., Any], str]] = {
    "model_dir": (flags.DEFINE_string, "The model directory."),
    "train_file": (
        flags.DEFINE_multi_string,
        "Files to train on. Default: the dataset, or Moby Dick.",
    ),
    "valid_file": (flags.DEFINE_multi_string, "Evaluated during training and at its end."),
    "steps": (flags.DEFINE_integer, "The total to reach, so the same command resumes."),
    "epochs": (flags.DEFINE_float, "The total passes over the data, in place of --steps."),
    "init_checkpoint": (flags.DEFINE_string, "Of --init_from: latest (the default) or best."),
    "seed": (flags.DEFINE_integer, "Makes the random choices repeatable."),
    "init_from": (flags.DEFINE_string, "A model directory whose weights to fine-tune."),
    "checkpoint": (flags.DEFINE_string, "latest, or best by validation. Default: latest."),
    "input_file": (flags.DEFINE_multi_string, "A file, a pattern, a directory, or - for stdin."),
    "split": (flags.DEFINE_string, "A split of the dataset, in place of --input_file."),
    "output_file": (flags.DEFINE_string, "The PNG to write."),
    "count": (flags.DEFINE_integer, "How many images. Default: 40."),
    "keep_rows": (flags.DEFINE_integer, "Of each input image. Default: the top half."),
    "export_dir": (flags.DEFINE_string, "A new or empty directory."),
    "vocabulary_file": (flags.DEFINE_string, "The SentencePiece model that the run used."),
    "module_import": (flags.DEFINE_multi_string, "A module of yours that registers layers."),
    "encoding": (flags.DEFINE_string, "Of the text files. Default: utf-8."),
    "input_format": (flags.DEFINE_string, "Such as csv or jsonl.gz. Default: by extension."),
    "allow_unknown": (flags.DEFINE_boolean, "Lets the output have the unknown token."),
    "prompt": (flags.DEFINE_multi_string, "The text to continue, or an encoder's input."),
    "max_tokens": (flags.DEFINE_integer, "The most tokens to add. Default: all that fit."),
    "temperature": (flags.DEFINE_float, "0 is greedy. Default: 1, or 0 for sequence-to-sequence."),
    "top_k": (flags.DEFINE_integer, "Keep this many likeliest tokens."),
    "top_p": (flags.DEFINE_float, "Sample among the likeliest tokens that have this mass."),
    "beam_size": (flags.DEFINE_integer, "Search with this many hypotheses."),
    "hypothesis_count": (flags.DEFINE_integer, "Print this many of them, with scores, as JSON."),
    "min_tokens": (flags.DEFINE_integer, "The fewest tokens before the end token."),
    "stop_strings": (flags.DEFINE_multi_string, "A text after which an output ends."),
    "no_repeat_ngram_size": (flags.DEFINE_integer, "No n-gram of this size occurs twice."),
    "target_prefix": (flags.DEFINE_string, "The text that each output starts with."),
    "prefix": (flags.DEFINE_string, "Only tokens that start with this text."),
    "context": (flags.DEFINE_string, "A text that is read before each line, and not scored."),
    "include_eos": (flags.DEFINE_boolean, "Score each line's end token. Default: true."),
    "per_token": (flags.DEFINE_boolean, "Print each token's text and score. Default: true."),
    "stride": (flags.DEFINE_integer, "The distance in tokens between the windows of a long text."),
    "host": (flags.DEFINE_string, "Default: 127.0.0.1. Others need $MTF_EMBED_API_KEY."),
    "port": (flags.DEFINE_integer, "Default: 8000."),
    "export_format": (flags.DEFINE_string, "saved_model (the default), huggingface or word2vec."),
    "all_programs": (flags.DEFINE_boolean, "Also for predict, constraints and shared prefixes."),
    "source": (flags.DEFINE_string, "The directory to import, or a Hugging Face model's name."),
    "gin_file": (flags.DEFINE_multi_string, "A gin file's path, or a shipped one's name."),
    "gin_param": (flags.DEFINE_multi_string, "A gin binding, such as d_model=512."),
    "mesh_shape": (flags.DEFINE_string, "Such as batch:2,model:4. Default: all GPUs or TPU cores."),
    "layout": (flags.DEFINE_string, "Such as batch:batch,vocab:model. Default: by axis name."),
    "tpu": (flags.DEFINE_string, "local: the same as the setting devices='tpu'."),
    "program_dir": (flags.DEFINE_string, "The programs of mtf-embed compile."),
    "coordinator_address": (flags.DEFINE_string, "With several hosts, host:port of the first."),
    "process_count": (flags.DEFINE_integer, "The number of hosts."),
    "process_index": (flags.DEFINE_integer, "This host's index, from 0."),
}
_SETTINGS = "gin_file gin_param module_import mesh_shape layout"
_TRAINING = (
    "model_dir train_file valid_file steps epochs seed init_from init_checkpoint encoding "
    f"input_format {_SETTINGS} tpu"
)
_RUNNING = "program_dir coordinator_address process_count process_index"
_READING = f"model_dir checkpoint input_file encoding input_format {_SETTINGS} tpu {_RUNNING}"
_SAMPLING = "temperature top_k top_p seed"
_CONSTRAINTS = "min_tokens stop_strings no_repeat_ngram_size"
_DECODING = f"max_tokens beam_size hypothesis_count allow_unknown {_SAMPLING} {_CONSTRAINTS}"
_DRAWING = f"output_file input_file count keep_rows {_SAMPLING}"


def _run_train(**options: Any) -> Iterable[str]:
    # Only the first host of a cluster has a summary.
    return [json.dumps(summary)] if (summary := mtf_embed.train(**options)) else []


def _pop_options(options: dict[str, Any], names: str) -> dict[str, Any]:
    return {name: options.pop(name) for name in names.split() if name in options}


def _load_model(options: dict[str, Any], method: str) -> Any:
    model = mtf_embed.load(**options)
    if not hasattr(model, method):
        raise UsageError(
            f"This command does not apply to a model whose task is {model.config.task.value}."
        )
    return model


def _get_field_names(model: Any) -> list[str]:
    from mtf_embed.data.converters import get_converter

    return get_converter(model.config).field_names


def _iterate_chunks(*arguments: Any) -> Iterable[list[Any]]:
    from mtf_embed.cli.streaming import iterate_chunks  # Imports NumPy, which --help must not.

    return iterate_chunks(*arguments)


def _pop_reading_options(
    options: dict[str, Any], name: str, texts: Any, input_file: Any
) -> dict[str, Any]:
    """For a command that takes the `texts` of the flag `name`, or an `input_file`."""
    if (texts is None) == (input_file is None):
        raise UsageError(f"Give either --{name} or --input_file.")
    reading = _pop_options(options, "encoding input_format")
    if reading and texts:
        raise UsageError(f"--{min(reading)} applies to --input_file, not to --{name}.")
    return reading


def _run_eval(input_file: list[str] | None = None, **options: Any) -> Iterable[str]:
    reading = _pop_options(options, "encoding input_format split stride")
    return [json.dumps(mtf_embed.load(**options).evaluate(input_file, **reading))]


def _run_score(
    input_file: list[str], context: str | None = None, per_token: bool = True, **options: Any
) -> Iterable[Line]:
    from mtf_embed.cli.streaming import format_score

    reading = _pop_options(options, "encoding input_format")
    scoring = _pop_options(options, "include_eos stride")
    model = _load_model(options, "score")
    for chunk in _iterate_chunks(input_file, reading, _get_field_names(model)):
        for scored in model.score_compactly(chunk, context, **scoring):
            yield format_score(scored) if per_token else json.dumps(scored.summary)


def _run_predict(
    prompt: list[str] | None = None, input_file: list[str] | None = None, **options: Any
) -> Iterable[str]:
    reading = _pop_reading_options(options, "prompt", prompt, input_file)
    predicting = _pop_options(options, "top_k prefix")
    model = _load_model(options, "predict_next_tokens")
    for chunk in (
        [prompt] if prompt else _iterate_chunks(input_file, reading, _get_field_names(model))
    ):
        yield from map(json.dumps, model.predict_next_tokens(chunk, **predicting))


def _run_generate(
    prompt: list[str] | None = None,
    input_file: list[str] | None = None,
    target_prefix: str = "",
    **options: Any,
) -> Iterable[str]:
    reading = _pop_reading_options(options, "prompt", prompt, input_file)
    decoding = _pop_options(options, _DECODING)
    model = _load_model(options, "generate")
    generator, names = model.create_generator(**decoding), _get_field_names(model)
    for chunk in (
        [prompt] if prompt else _iterate_chunks(input_file, reading, names[:1], len(names) > 1)
    ):
        if "hypothesis_count" in decoding:
            yield from map(
                json.dumps,
                model.generate_hypotheses(
                    chunk, **{"beam_size": 1} | decoding, target_prefix=target_prefix
                ),
            )
        else:
            for prefix, generation in model.run_generator(generator, chunk, target_prefix):
                yield " ".join(model.decode(prefix + generation.new_ids).splitlines())


def _run_serve(**options: Any) -> Iterable[str]:
    mtf_embed.serve(**options)
    return []


def _run_draw(**options: Any) -> Iterable[str]:
    drawing = _pop_options(options, _DRAWING)
    return [_load_model(options, "write_grid").write_grid(**drawing)]


def _make_printing_command(function: str) -> Callable[..., Iterable[str]]:
    return lambda **options: [str(getattr(mtf_embed, function)(**options))]


class Command(NamedTuple):
    summary: str
    run: Callable[..., Iterable[Line]]  # Returns the lines to print.
    flags: str
    required: str


COMMANDS = {
    "train": Command(
        "Train a model, or resume one.", _run_train, f"{_TRAINING} {_RUNNING}", "model_dir"
    ),
    "eval": Command(
        "Print a file's loss and perplexity.", _run_eval, f"{_READING} split stride", "model_dir"
    ),
    "score": Command(
        "Print each line's log-probability.",
        _run_score,
        f"{_READING} context include_eos stride per_token",
        "model_dir input_file",
    ),
    "generate": Command(
        "Print new text for each prompt.",
        _run_generate,
        f"{_READING} prompt target_prefix {_DECODING}",
        "model_dir",
    ),
    "predict": Command(
        "Print each prompt's likeliest next tokens.",
        _run_predict,
        f"{_READING} prompt top_k prefix",
        "model_dir",
    ),
    "serve": Command(
        "Serve /v1/completions over HTTP.",
        _run_serve,
        f"model_dir checkpoint host port {_SETTINGS} tpu program_dir",
        "model_dir",
    ),
    "draw": Command(
        "Sample or complete images into a PNG grid.",
        _run_draw,
        f"model_dir checkpoint {_DRAWING} {_SETTINGS} tpu {_RUNNING}",
        "model_dir output_file",
    ),
    "plan": Command(
        "Print what training would need.", _make_printing_command("plan"), _TRAINING, ""
    ),
    "compile": Command(
        "Write programs that run without TensorFlow.",
        _make_printing_command("compile"),
        f"{_TRAINING} program_dir beam_size top_k all_programs",
        "model_dir program_dir",
    ),
    "export": Command(
        "Write a SavedModel, a Hugging Face T5 or word vectors.",
        _make_printing_command("export"),
        f"model_dir export_dir export_format checkpoint beam_size {_SETTINGS}",
        "model_dir export_dir",
    ),
    "import-t5": Command(
        "Turn a Hugging Face T5 or Flan-T5 into a model directory.",
        _make_printing_command("import_t5"),
        f"source model_dir {_SETTINGS}",
        "source model_dir",
    ),
    "import-estimator": Command(
        "Turn an estimator run with t5/layers.gin into a model directory.",
        _make_printing_command("import_estimator"),
        f"source vocabulary_file model_dir {_SETTINGS}",
        "source vocabulary_file model_dir",
    ),
}
