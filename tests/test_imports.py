"""A module imports only from its own level and from those before it."""

import ast
import pathlib
import subprocess
import sys

import mtf_embed

LEVELS = [
    *("errors", "special_tokens", "compat", "files", "config", "data", "storage", "kernels", "ops"),
    *("adaptive_softmax", "transformer", "decoding", "mesh", "steps", "runtime", "inference"),
    *("training", "convert", "serving", "t5", "cli"),
    *("__init__", "__main__"),
]
PACKAGE = pathlib.Path(mtf_embed.__file__).parent


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((prefix + alias.name).split(".") for alias in node.names)


def test_imports_point_one_way():
    for path in PACKAGE.rglob("*.py"):
        level = LEVELS.index(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
        for root, *rest in imported_names(path):
            assert root not in ("tests", "tools"), path
            assert root != "torch" or path.name == "huggingface_t5.py", path
            assert root != "jax" or path.parent.name in ("kernels", "runtime"), path
            assert root not in ("tensorflow", "mesh_tensorflow") or path.name == "compat.py", path
            assert root != "mtf_embed" or not rest or LEVELS.index(rest[0]) <= level, (path, rest)


def test_every_directory_is_a_level_with_a_stated_job():
    names = {path.stem for path in PACKAGE.iterdir() if path.name != "__pycache__"}
    assert names == set(LEVELS)
    for path in PACKAGE.rglob("*.py"):
        assert path.name == "__main__.py" or ast.get_docstring(
            ast.parse(path.read_text("utf-8"))
        ), path


def test_only_building_a_step_imports_tensorflow():
    packages = "config", "data", "storage", "kernels", "inference", "training"
    modules = [f"mtf_embed.{x}.{path.stem}" for x in packages for path in PACKAGE.glob(f"{x}/*.py")]
    script = f"import sys, mtf_embed.runtime.xla, {', '.join(modules)}; print(*sys.modules)"
    assert (
        "tensorflow"
        not in subprocess.check_output([sys.executable, "-c", script], text=True).split()
    )
