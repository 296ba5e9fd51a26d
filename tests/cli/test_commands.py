import json
import pathlib
import re
import resource
import subprocess
import sys
import threading

import pytest

import mtf_embed
from mtf_embed import UsageError
from mtf_embed.cli import streaming
from mtf_embed.cli.commands import COMMANDS
from mtf_embed.cli.main import run
from mtf_embed.cli.parser import parse_arguments
from tests import corpora


def run_command(*arguments, **options):
    return subprocess.run(
        [sys.executable, "-m", "mtf_embed", *arguments], capture_output=True, text=True, **options
    )


def test_stdout_has_results_and_stderr_no_tensorflow_logs(text_file, tmp_path):
    flags = [f"--model_dir={tmp_path}", f"--train_file={text_file}", "--steps=2"]
    result = run_command("train", *flags, *corpora.to_flags(corpora.TINY))
    assert json.loads(result.stdout)["steps"] == 2
    assert "tokens/s" in result.stderr
    starts = {line.split()[0] for line in result.stderr.splitlines() if line and "%|" not in line}
    assert starts == {"Using", "Tokenizing", "17"}


def test_sentencepiece_trains_from_a_pipe_of_a_named_format(tmp_path):
    records = "".join(json.dumps({"text": line}) + "\n" for line in corpora.make_sentences(50))
    flags = [f"--model_dir={tmp_path}", "--train_file=-", "--input_format=jsonl", "--steps=1"]
    settings = corpora.TINY | {"vocabulary": "sentencepiece", "byte_fallback": True}
    assert run_command("train", *flags, *corpora.to_flags(settings), input=records).returncode == 0
    vocabulary = mtf_embed.load(tmp_path).vocabulary
    assert len(vocabulary.encode("Ω🐋")) == 1 + 6
    assert vocabulary.encode("{")[-1] == 3 + ord("{")  # A byte: the syntax was not learned.


def test_full_disk_prints_one_line_and_exits_with_the_retry_status(trained):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (6_000, 6_000))

    result = run_command(
        "train", f"--model_dir={trained}", "--steps=301", preexec_fn=limit_file_size
    )
    last_line = result.stderr.splitlines()[-1]
    assert result.returncode == 75
    assert re.fullmatch(r"mtf-embed: Could not save step 301; .* File too large\.", last_line)
    assert len(last_line) < 120 + len(str(trained))


def test_module_of_a_custom_layer_may_import_mesh_tensorflow_first(tmp_path):
    page = (pathlib.Path(__file__).parents[2] / "docs/layers.md").read_text("utf-8")
    (tmp_path / "my_layers.py").write_text(
        "import mesh_tensorflow\n" + re.findall(r"```python\n(.*?)```", page, re.S)[-1]
    )
    flags = "--module_import=my_layers", "--gin_param=decoder_layers=['square']", "--gin_file=tiny"
    script = pathlib.Path(sys.executable).with_name("mtf-embed")
    assert "Parameters" in subprocess.check_output(
        [script, "plan", *flags], cwd=tmp_path, text=True
    )


def test_generate_reads_the_input_column_of_pairs(translator_dir, tmp_path):
    path = corpora.write(tmp_path / "pairs.tsv", ["input\ttarget", "one two\tx", "five\ty"])
    outputs = run(["generate", f"--model_dir={translator_dir}", f"--input_file={path}"])
    assert list(outputs) == ["eins zwei", "fünf"]


def test_usage_error_prints_single_line():
    result = run_command("train", "--model_dr=x")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert "Did you mean '--model_dir'?" in result.stderr


def test_help_does_not_import_tensorflow():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "mtf_embed", "--help"],
        capture_output=True,
        text=True,
    )
    assert set(COMMANDS) <= set(result.stdout.split())
    assert not {"tensorflow", "numpy"} & set(result.stderr.split())
    assert "--beam_size" in run_command("generate", "--help").stdout


def test_flag_value_may_start_with_a_dash():
    _, options = parse_arguments(
        ["generate", "--model_dir", "x", "--prompt", "-ish", "--allow_unknown"]
    )
    assert options == {"model_dir": "x", "prompt": ["-ish"], "allow_unknown": True}


def test_eval_score_and_generate_print_what_the_model_returns(
    language_model, language_model_dir, tmp_path
):
    lines = ["the old cat", "", "the young dog"]
    path = corpora.write(tmp_path / "lines.txt", lines)
    flags = [f"--model_dir={language_model_dir}", f"--input_file={path}"]
    assert list(map(json.loads, run(["eval", *flags]))) == [language_model.evaluate(path)]
    assert list(map(json.loads, run(["score", *flags]))) == language_model.score(lines)
    printed = run(["generate", *flags, "--seed=3", "--temperature=2", "--max_tokens=5"])
    assert list(printed) == language_model.generate(lines, 5, 2.0, seed=3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trian"], "Did you mean 'train'"),
        (["train"], "needs --model_dir"),
        (["train", "--model_dir=x", "--steps=many"], "many"),
        (["generate", "--model_dir=x", "--prompt", "two", "words"], "Quote values"),
        (["generate", "--model_dir=x"], "either --prompt or --input_file"),
        (["generate", "--model_dir=x", "--prompt=a"], "holds no trained model"),
        (["estimator", "--model_dir=x"], r'pip install "\.\[estimator\]"'),
    ],
)
def test_invalid_command_line_names_the_cause(arguments, message):
    with pytest.raises(UsageError, match=message):
        list(run(arguments))


def test_score_prints_each_result_before_its_pipe_closes(language_model_dir):
    command = [
        sys.executable,
        "-m",
        "mtf_embed",
        "score",
        f"--model_dir={language_model_dir}",
        "--input_file=-",
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:
        watchdog = threading.Timer(120, job.kill)
        watchdog.start()
        for count in 1, 40:
            print("the " * count, file=job.stdin, flush=True)
            assert json.loads(job.stdout.readline())["tokens"] == count + 1
        watchdog.cancel()
    assert job.returncode == 0


def test_chunks_keep_the_samples_and_precede_an_error(
    language_model, language_model_dir, tmp_path, monkeypatch
):
    monkeypatch.setattr(streaming, "MAX_CHUNK_CHARACTERS", 7)
    (tmp_path / "a.txt").write_bytes(b"the\n" * 8 + b"\xff\n")
    flags = f"--model_dir={language_model_dir}", f"--input_file={tmp_path / 'a.txt'}", "--seed=1"
    outputs = run(["generate", *flags, "--temperature=3"])
    assert [next(outputs) for _ in range(8)] == language_model.generate(
        ["the"] * 8, temperature=3, seed=1
    )
    with pytest.raises(UsageError, match="line 9"):
        next(outputs)


def test_generate_prints_hypotheses_as_json(translator, translator_dir):
    flags = "--prompt=one two", "--beam_size=3", "--hypothesis_count=2", "--target_prefix=eins"
    (line,) = run(["generate", f"--model_dir={translator_dir}", *flags])
    assert [json.loads(line)] == translator.generate_hypotheses(
        ["one two"], 3, 2, target_prefix="eins"
    )
    assert json.loads(line)[0]["text"] == "eins zwei"


def test_long_score_is_printed_in_parts(language_model, language_model_dir, tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "BLOCK_TOKENS", 2)
    path = corpora.write(tmp_path / "a.txt", [text := "the old cat meows."])
    (parts,) = run(["score", f"--model_dir={language_model_dir}", f"--input_file={path}"])
    assert not isinstance(parts, str)
    assert ["".join(parts)] == list(map(json.dumps, language_model.score([text])))
