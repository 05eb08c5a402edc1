"""The package installs and runs outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGED = [
    "amgn",
    "kernels",
    "train",
    "csrc",
    "setup.py",
    "pyproject.toml",
    "MANIFEST.in",
    "README.md",
    "LICENSE",
]


def test_a_wheel_from_a_git_url_trains_and_predicts(tmp_path):
    def run(*command, **environment):
        done = subprocess.run(
            command, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    source, site = tmp_path / "source", tmp_path / "site"
    source.mkdir()
    for name in (*PACKAGED, ".gitignore"):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "-m", "test"]):
        run(*git, *command)
    pip, offline = [sys.executable, "-m", "pip"], ["--no-deps", "--no-index"]
    # Unoptimised, because this tests the packaging and the full build is slow.
    build = {"AMGN_CXXFLAGS": "-O0", "AMGN_LIBRARIES": "portable,avx2,avx512"}
    run(*pip, "wheel", *offline, "--no-build-isolation", "--no-cache-dir", f"git+file://{source}", **build)
    run(*pip, "install", *offline, "--target", site, *tmp_path.glob("amgn-*.whl"))
    shutil.rmtree(source)

    script = f"""
import amgn, amgn_kernels, amgn_train.cli
assert all(m.__file__.startswith({str(site)!r}) for m in (amgn, amgn_kernels, amgn_train))
arguments = "--recipe tiny --train site/amgn/sample/train.json --out model".split()
amgn_train.cli.app(arguments, standalone_mode=False)
print(amgn_kernels.backend_for("cpu", __import__("torch").float32))
print(amgn.Pipeline.from_pretrained("model")("Where?", [("Rome", ["In Italy."])]).supporting_facts)
"""
    assert run(sys.executable, "-c", script, PYTHONPATH=str(site)).splitlines() == ["cpp", "(('Rome', 0),)"]
    for folder in ("amgn/starter", "amgn/sample", "amgn/explain"):
        packaged, wanted = (
            {p.name for p in (root / folder).rglob("*.*") if p.suffix != ".pyc"} for root in (site, ROOT)
        )
        assert packaged == wanted
    assert "predict" in run(site / "bin/amgn", "--help", PYTHONPATH=str(site))
    assert "--recipe" in run(site / "bin/amgn-train", "--help", PYTHONPATH=str(site))
