"""A bundle's __main__.py: unpacks the wheels that the machine lacks, and runs `tools.gpu.run`."""

import importlib.metadata
import os
import pathlib
import subprocess
import sys
import tempfile
import zipfile

bundle = pathlib.Path(__file__).parent.absolute()
with tempfile.TemporaryDirectory() as packages:
    for wheel in bundle.glob("wheels/*.whl"):
        if not list(importlib.metadata.distributions(name=wheel.name.partition("-")[0])):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(packages)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(bundle / "source"), packages])}
    command = [sys.executable, "-P", "-m", "tools.gpu.run", bundle, *sys.argv[1:]]
    sys.exit(subprocess.run(command, env=environment).returncode)
