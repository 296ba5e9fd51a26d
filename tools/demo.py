"""Trains on Moby Dick, then compares the model with word counts and lets it write."""

import logging

import mtf_embed

MODEL_DIR = "runs/demo"
PROMPTS = ["The whale", "Captain Ahab", "It was a"]


def main() -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("mtf_embed").setLevel(logging.INFO)
    logging.getLogger("tensorflow").setLevel(logging.ERROR)
    summary = mtf_embed.train(MODEL_DIR, gin_file="demo")
    print(f"\nValidation perplexity: {summary['validation']['perplexity']:.0f}")
    print(f"A unigram model's:     {summary['unigram_perplexity']:.0f}\n")
    texts = mtf_embed.load(MODEL_DIR).generate(PROMPTS, max_tokens=40, top_p=0.95, seed=0)
    for prompt, text in zip(PROMPTS, texts, strict=True):
        print(f"[{prompt}] {text}")


if __name__ == "__main__":
    main()
