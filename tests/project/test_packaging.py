"""Each way to install gives a working command, away from the checkout."""

import json
import re
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
WEIGHT = np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)
NETWORK = f"""
import torch

model = torch.nn.Sequential(torch.nn.Linear(4, 3, bias=False), torch.nn.ReLU())
model[0].weight.data = torch.tensor({WEIGHT.tolist()})
"""

pytestmark = pytest.mark.slow


def run(*command, cwd=None, code=0):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == code, done.stdout + done.stderr
    return done


def requirement(kind, folder):
    if kind == "git":
        if not (ROOT / ".git").exists():
            pytest.skip("not a git checkout")
        return f"git+{ROOT.as_uri()}"
    run(sys.executable, "-m", "build", f"--{kind}", "--outdir", folder, ROOT)
    (archive,) = folder.iterdir()
    return archive


def test_the_sdist_has_all_that_any_platform_builds_from(tmp_path):
    with tarfile.open(requirement("sdist", tmp_path)) as archive:
        packed = {ROOT.joinpath(*Path(name).parts[1:]) for name in archive.getnames()}
    assert {*ROOT.glob("csrc/**/*.*"), *ROOT.glob("cmake/*")} <= packed


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_installs_and_does_the_main_job(kind, tmp_path, monkeypatch):
    # The portable kernels will do, and the others take minutes to compile.
    others = re.findall(r"try_isa\((\w+) \w+\.h", (ROOT / "csrc/CMakeLists.txt").read_text())
    monkeypatch.setenv("CMAKE_ARGS", f"-DQFUSE_SKIP_ISAS={';'.join(others)}")
    venv = tmp_path / "venv"
    run(sys.executable, "-m", "venv", venv)
    run(venv / "bin/pip", "install", requirement(kind, tmp_path / "dist"))
    (site,) = venv.glob("lib/python*/site-packages")
    assert (site / "qfuse/py.typed").exists()

    def qfuse(line, code=0):
        return run(venv / "bin/qfuse", *line.split(), cwd=tmp_path, code=code)

    x = np.random.default_rng(0).standard_normal((16, 4), np.float32)
    np.save(tmp_path / "x.npy", x)
    (tmp_path / "network.py").write_text(NETWORK)
    quantize = "quantize network:model -c x.npy -o m.qf"
    advice = qfuse(quantize, code=1).stderr
    assert "[torch]" in advice
    assert str(ROOT.as_uri() if kind == "git" else tmp_path / "dist") in advice

    # Borrow PyTorch rather than install gigabytes again. It comes after the new qfuse on the path.
    borrowed = site / "borrowed.pth"
    borrowed.write_text(sysconfig.get_path("purelib"))
    qfuse(quantize)
    qfuse("export m.qf --format c -o c")
    assert (tmp_path / "c/model.h").exists()
    borrowed.unlink()

    y = [
        result["outputs"]["output"] for result in json.loads(qfuse("run m.qf x.npy --json").stdout)
    ]
    np.testing.assert_allclose(y, np.maximum(x @ WEIGHT.T, 0), atol=0.05)
