"""Small random T5 models in each form that transformers loads, against transformers."""

import collections
import functools
import itertools
import json

import huggingface_hub
import pytest
import torch
import transformers
from sentencepiece import sentencepiece_model_pb2

import mtf_embed
from mtf_embed.data.pieces import PieceVocabulary
from tests import corpora

PAIRS = [("one two three four five " * 4, "eins zwei"), ("five", "drei fünf vier")]
SENTINELS = "one (<extra_id_0>) two<extra_id_0><extra_id_1> five", "<extra_id_1>.drei"
ADDED = "{ one } <row>", "<row> zwei{"
FLAN = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}


def write_t5(directory, model_class=transformers.T5ForConditionalGeneration, **options):
    """With spiece.model as its only tokenizer file, as on the hub."""
    pieces = PieceVocabulary.train(corpora.make_pairs(50), 30)
    sizes = {"d_model": 16, "d_ff": 24, "num_heads": 3, "d_kv": 4, "num_layers": 2}
    config = model_class.config_class(
        **sizes, **options, vocab_size=len(pieces) + 108, decoder_start_token_id=0
    )
    torch.manual_seed(0)
    model = model_class(config).requires_grad_(False)
    if options:
        model.lm_head.weight = torch.nn.Parameter(torch.randn(config.vocab_size, 16), False)
    for weight in model.parameters():
        weight += 0.3 * torch.randn_like(weight)
    model.save_pretrained(directory)
    (directory / "spiece.model").write_bytes(rename_reserved_pieces(pieces))
    return model


def rename_reserved_pieces(pieces):
    model = sentencepiece_model_pb2.ModelProto.FromString(pieces.serialize())
    for piece, name in zip(model.pieces, ["<pad>", "</s>", "<unk>"], strict=False):
        piece.piece = name
    return model.SerializeToString()


def import_and_compare(source, model_dir, pairs):
    reference_model = transformers.AutoModelForSeq2SeqLM.from_pretrained(
        source, dtype=torch.float32
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    imported = mtf_embed.load(mtf_embed.import_t5(source, model_dir))
    outputs = imported.generate_ids([text for text, _ in pairs], 6)
    for pair, score, ids in zip(pairs, imported.score(pairs), outputs, strict=True):
        assert [[*imported.vocabulary.encode(x), 1] for x in pair] == tokenizer([*pair]).input_ids
        inputs, target = (tokenizer(text, return_tensors="pt").input_ids for text in pair)
        expected = (
            reference_model(inputs, labels=target).logits[0].log_softmax(-1).gather(1, target.T)
        )
        assert score["token_log_probs"] == pytest.approx(expected[:, 0].tolist(), abs=1e-4)
        assert (
            ids
            == reference_model.generate(inputs, max_new_tokens=6, suppress_tokens=[0])[
                0, 1:
            ].tolist()
        )
    return imported


def test_t5_scores_decodes_and_fine_tunes(pair_file, tmp_path):
    write_t5(tmp_path / "source")
    imported = import_and_compare(tmp_path / "source", tmp_path / "model", [*PAIRS, SENTINELS])
    assert min(imported.vocabulary.encode("one</s> <pad>")) > 1
    assert (
        imported.vocabulary.decode(
            [*imported.vocabulary.encode("one two"), len(imported.vocabulary) - 1]
        )
        == "one two"
    )
    values = {"sequence_length": 32, "warmup_steps": 0, "learning_rate": 0.02, "steps": 10}
    tuned = mtf_embed.train(tmp_path / "model", pair_file, pair_file, **values)
    assert tuned["validation"]["loss"] < imported.evaluate(pair_file)["loss"] - 0.2


def test_flan_with_added_tokens_and_sharded_bfloat16_weights(tmp_path):
    model, source = write_t5(tmp_path / "hub", **FLAN), tmp_path / "source"
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "hub")
    tokenizer.add_tokens(["{", "}", "<row>"])
    tokenizer.save_pretrained(source)
    model.bfloat16().save_pretrained(source, max_shard_size="10KB")
    assert not (source / "spiece.model").exists()
    import_and_compare(source, tmp_path / "model", [PAIRS[0], ADDED, SENTINELS])


def test_mt5_with_pytorch_weights(tmp_path):
    model = write_t5(tmp_path / "source", transformers.MT5ForConditionalGeneration, **FLAN)
    (tmp_path / "source/model.safetensors").unlink()
    (tmp_path / "source/tokenizer_config.json").write_text(json.dumps({"extra_ids": 0}))
    torch.save(model.state_dict(), tmp_path / "source/pytorch_model.bin")
    import_and_compare(tmp_path / "source", tmp_path / "model", PAIRS)


def test_directory_without_a_model_is_refused(tmp_path):
    with pytest.raises(mtf_embed.UsageError, match=r"has no config\.json"):
        mtf_embed.import_t5(tmp_path, tmp_path / "model")


def check_searches(imported, source, texts, target_prefix, stop_string, max_tokens):
    """N-best lists and every constraint, alone and together, against transformers."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(source, dtype=torch.float32)
    prefix = torch.tensor([[0, *tokenizer(target_prefix).input_ids[:-1]]])
    constraints = [
        ({"min_tokens": max_tokens - 2}, {"min_new_tokens": max_tokens - 2}),
        ({"no_repeat_ngram_size": 1}, {"no_repeat_ngram_size": 1}),
        ({"no_repeat_ngram_size": 2}, {"no_repeat_ngram_size": 2}),
        ({"stop_strings": stop_string}, {"stop_strings": stop_string, "tokenizer": tokenizer}),
        ({"target_prefix": target_prefix}, {"decoder_input_ids": prefix}),
    ]
    combined = tuple(
        {k: v for x in side for k, v in x.items()} for side in zip(*constraints, strict=True)
    )
    changed_counts, unconstrained = collections.Counter(), {}
    for text, (options, t5_options) in itertools.product(texts, [({}, {}), *constraints, combined]):
        inputs = tokenizer(text, return_tensors="pt").input_ids
        generate = functools.partial(
            model.generate, inputs, max_new_tokens=max_tokens, suppress_tokens=[0], **t5_options
        )
        assert imported.generate_ids([text], max_tokens, **options) == generate()[:, 1:].tolist(), (
            options
        )
        expected = generate(
            num_beams=4,
            num_return_sequences=3,
            length_penalty=0.0,
            output_scores=True,
            return_dict_in_generate=True,
        )
        (hypotheses,) = imported.generate_hypotheses([text], 4, 3, max_tokens=max_tokens, **options)
        assert [x["text"] for x in hypotheses] == [
            imported.decode(x) for x in expected.sequences.tolist()
        ], options
        assert [x["log_prob"] for x in hypotheses] == pytest.approx(
            expected.sequences_scores.tolist(), abs=1e-3
        )
        unconstrained.setdefault(text, hypotheses)
        changed_counts.update([*options] if hypotheses != unconstrained[text] else [])
    return changed_counts


def test_searches_equal_transformers_on_t5_small(tmp_path):
    try:
        source = huggingface_hub.snapshot_download(
            "google-t5/t5-small", allow_patterns=["*.json", "spiece.model", "model.safetensors"]
        )
    except OSError as error:
        pytest.skip(f"t5-small can't be downloaded: {error}")
    imported = mtf_embed.load(mtf_embed.import_t5(source, tmp_path), length_penalty=0.0)
    texts = [
        "translate English to German: The dog and the dog and the dog.",
        "translate English to French: Good morning.",
    ]
    changed_counts = check_searches(imported, source, texts, "Ein", "d u", 14)
    assert len(changed_counts) == 4 and min(changed_counts.values()) > len(texts)


@pytest.mark.parametrize("options", [{}, FLAN], ids=["tied", "flan"])
def test_fine_tuned_t5_exports_to_transformers(options, pair_file, tmp_path):
    write_t5(tmp_path / "source", **options)
    mtf_embed.import_t5(tmp_path / "source", tmp_path / "model")
    mtf_embed.train(
        tmp_path / "model",
        pair_file,
        sequence_length=96,
        warmup_steps=0,
        learning_rate=0.05,
        steps=2,
    )
    path = mtf_embed.export(tmp_path / "model", tmp_path / "export", export_format="huggingface")
    again = import_and_compare(path, tmp_path / "again", [*PAIRS, SENTINELS])
    expected = [x["log_prob"] for x in mtf_embed.load(tmp_path / "model").score(PAIRS[1:])]
    assert [x["log_prob"] for x in again.score(PAIRS[1:])] == pytest.approx(expected, abs=1e-4)


def test_other_architecture_is_refused_with_the_reasons(translator_dir, tmp_path):
    with pytest.raises(
        mtf_embed.UsageError, match="positions is 'rotary', not 'relative'; vocabulary is 'words'"
    ):
        mtf_embed.export(translator_dir, tmp_path / "export", export_format="huggingface")
    assert not list(tmp_path.iterdir())
