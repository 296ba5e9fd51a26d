from setuptools import find_packages, setup

SERVE = ["fastapi", "uvicorn"]

setup(
    name="mtf_embed",
    version="0.4.0",
    description="Transformers with very large vocabularies, on Mesh TensorFlow",
    # Only estimator runs need a Python this old. All else is tested on that of .python-version.
    python_requires=">=3.11",
    # gin/ can't be a top-level package: it would shadow gin-config.
    packages=[*find_packages(include=["mtf_embed*"]), "mtf_embed.gin_files"],
    package_dir={"mtf_embed.gin_files": "gin"},
    package_data={"mtf_embed.gin_files": ["*/*.gin"], "mtf_embed.data": ["*.xz"]},
    entry_points={"console_scripts": ["mtf-embed = mtf_embed.cli.main:main"]},
    install_requires=[
        "absl-py",
        'backports.zstd; python_version < "3.14"',
        "filelock>=3.7",
        "fsspec",
        'gcsfs; python_version >= "3.12"',  # It conflicts with TensorFlow 2.15's protobuf.
        "gin-config==0.5.0",
        "huggingface_hub",
        "importlib_resources",  # tensorflow-datasets needs it, but does not say so.
        # The linker uses its unstable compiler interface. Estimator runs don't need it.
        'jax>=0.11.2,<0.13; python_version >= "3.12"',
        "mesh-tensorflow==0.1.21",
        "ml_dtypes",
        "numpy<2.6",  # TensorFlow 2.22 fails to import with it.
        "pillow",
        "pyarrow",
        "pydantic>=2",
        "regex",
        "safetensors",
        "sentencepiece",
        "tensorboard",
        "tensorflow>=2.15,<2.23",
        "tensorflow-datasets>=4.9",
        "tensorstore>=0.1.74",
        "tokenizers",
        "tqdm",
        "transformers>=5",
    ],
    extras_require={
        "gpu": ["jax[cuda13]", "jax-triton>=0.4.1"],
        "tpu": ["jax[tpu]"],
        "serve": SERVE,
        "estimator": [
            "flax>=0.10",  # For seqio. A resolver may otherwise choose one that fails to import.
            "sentencepiece==0.2.0",
            "setuptools<81",  # Upstream imports pkg_resources.
            "t5==0.9.4",
            "tensorflow==2.15.1",
            "tensorflow-metadata==1.15.0",
            "torch>=2.16",
        ],
        "test": [
            *SERVE,
            "hypothesis",
            "mypy",
            "openai",
            "pytest",
            "pytest-xdist",
            "ruff",
            "scipy",
            "torch>=2.16",
            "triton",
        ],
        "benchmark": [*SERVE, "ctranslate2", "matplotlib", "sacrebleu", "torch>=2.16"],
    },
)
