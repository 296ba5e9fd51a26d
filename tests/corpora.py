"""Small made-up corpora that a tiny model can learn, and that model's settings."""

import random

TINY = {
    "d_model": 32,
    "d_ff": 64,
    "num_heads": 2,
    "d_kv": 16,
    "decoder_layers": ["att", "drd"],
    "sequence_length": 16,
    "batch_size": 4,
    "warmup_steps": 5,
    "optimizer": "adafactor",
    "learning_rate": 0.03,
    "dropout_start_epoch": 0,
    "activation_dtype": "float32",
    "byte_fallback": False,
}
TRANSLATOR = TINY | {
    "encoder_layers": ["att", "drd"],
    "decoder_layers": ["att", "enc_att", "drd"],
    "batch_size": 16,
    "dropout_rate": 0.0,
}
SOUNDS = {"cat": "meows", "dog": "barks", "cow": "moos", "owl": "hoots", "bee": "hums"}
NUMBERS = {"one": "eins", "two": "zwei", "three": "drei", "four": "vier", "five": "fünf"}
LETTERS = "abcdefghijklmno"  # Words, with the ids 3 to 17.


def make_letters(count, seed=0):
    return " ".join(random.Random(seed).choices(LETTERS, k=count))


def make_sentences(count, seed=0):
    generator = random.Random(seed)
    animals = generator.choices(list(SOUNDS), [16, 8, 4, 2, 2], k=count)
    return [f"the {generator.choice(['old', 'young'])} {a} {SOUNDS[a]}." for a in animals]


def make_pairs(count, seed=0):
    generator = random.Random(seed)
    inputs = [
        sorted(generator.sample(list(NUMBERS), generator.randint(1, 3))) for _ in range(count)
    ]
    return [f"{' '.join(words)}\t{' '.join(map(NUMBERS.get, words))}" for words in inputs]


def write(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def to_flags(settings):
    return [f"--gin_param={name}={value!r}" for name, value in settings.items()]
