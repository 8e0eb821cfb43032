#!/usr/bin/env python3
"""Runs each framework's tests on its oldest promised release, and on the newest that PyPI has.

A name such as jax-newest:3.12 chooses another Python. The Pythons come from conda-forge.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
COMMON = "h5py ipython jsonschema pytest pytest-xdist xxhash"
TORCH_TESTS = ["tests/torch tests/trainers", "tests/ranks"]
WITH_TORCH = "accelerate expecttest keras mlflow-skinny tensorboard tensorboardX torchvision wandb"

WITHOUT_NNX = " ".join(f"--ignore tests/jax/test_jax_{x}.py" for x in ("nnx", "numbers", "spikes"))


class Versions(NamedTuple):
    python: str
    packages: str
    # The arguments of each run of pytest.
    runs: list[str]


VERSIONS = {
    "torch-oldest": Versions(
        "3.10", f"torch==2.8.0 lightning==2.5.0 transformers==4.46.0 {WITH_TORCH}", TORCH_TESTS
    ),
    "torch-newest": Versions("3.14", f"torch lightning transformers {WITH_TORCH}", TORCH_TESTS),
    "tensorflow-oldest": Versions(
        "3.10", "tensorflow==2.19.0 keras==3.9.0 tf_keras==2.19.0", ["tests/tensorflow"]
    ),
    # TensorFlow 2.22 cannot be imported beside NumPy 2.6.
    "tensorflow-newest": Versions(
        "3.14", "tensorflow keras tensorboard tf_keras numpy<2.6", ["tests/tensorflow"]
    ),
    "jax-oldest": Versions(
        "3.11", "jax==0.9.0 equinox flax==0.12.3 keras optax==0.2.6", ["tests/jax"]
    ),
    # Flax 0.12.12 cannot import nnx beside JAX 0.12, so that is tested on the release before.
    "jax-nnx": Versions("3.12", "jax<0.12 equinox flax keras optax", ["tests/jax"]),
    "jax-newest": Versions(
        "3.14",
        "jax equinox flax keras optax scipy",
        [f"tests/jax {WITHOUT_NNX}"],
    ),
}


def prepare(name: str, python: str, packages: str, cache: Path, conda: str) -> Path:
    interpreter, environment = cache / f"python-{python}", cache / f"{name}-{python}"
    if not (interpreter / "bin" / "python").exists():
        channel = ["--override-channels", "--channel", "conda-forge"]
        create = [conda, "create", "--yes", "--quiet", "--prefix", interpreter, *channel]
        subprocess.run([*create, f"python={python}"], check=True)
    if not (environment / "bin" / "pip").exists():
        subprocess.run([interpreter / "bin" / "python", "-m", "venv", environment], check=True)
    requirements = environment / "requirements.txt"
    requirements.write_text("\n".join([*packages.split(), *COMMON.split(), ""]))
    install = [ROOT / "tools" / "python_environment.sh", environment, requirements, "--upgrade"]
    subprocess.run(install, check=True)
    return environment


def passes(environment: Path, runs: list[str], pytest_options: list[str]) -> bool:
    path = os.pathsep.join([str(ROOT / "build"), str(environment / "bin"), os.environ["PATH"]])
    pytest = [environment / "bin" / "python", "-m", "pytest", *pytest_options]
    commands = [["nanhunt", "doctor"], *([*pytest, *run.split()] for run in runs)]
    options = {"cwd": ROOT, "env": os.environ | {"PATH": path}}
    statuses = [subprocess.run(command, **options).returncode for command in commands]
    return not any(statuses)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default all of: {' '.join(VERSIONS)}")
    parser.add_argument("--cache", type=Path, required=True, help="where the environments go")
    parser.add_argument("--conda", default="micromamba", help="or mamba, or conda")
    parser.add_argument("--pytest", nargs=argparse.REMAINDER, default=[], help="its options")
    options = parser.parse_args()
    results = {}
    for chosen in options.names or VERSIONS:
        name, _, python = chosen.partition(":")
        if name not in VERSIONS:
            parser.error(f"{name} is none of: {' '.join(VERSIONS)}")
        versions = VERSIONS[name]
        python = python or versions.python
        print(f"\n== {name} on Python {python}", flush=True)
        environment = prepare(name, python, versions.packages, options.cache, options.conda)
        results[f"{name} on Python {python}"] = passes(environment, versions.runs, options.pytest)
    print()
    for title, has_passed in results.items():
        print(f"{title}: {'passed' if has_passed else 'FAILED'}")
    return 0 if all(results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
