"""Each way to install gives a command that trains, outside the checkout."""

import shutil
import sysconfig
import venv

import pytest

from tests.support.commands import python, run
from tests.support.processes import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """From a copy, so that no leftover of an earlier build gets in."""
    repository = tmp_path_factory.mktemp("repository")
    for name in ("src", "configs"):
        leftovers = shutil.ignore_patterns("*.egg-info", "__pycache__")
        shutil.copytree(ROOT / name, repository / name, symlinks=True, ignore=leftovers)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, repository)
    for command in ("init -q", "add .", "-c user.name=test -c user.email=test@localhost commit -qm test"):
        run("git", *command.split(), cwd=repository)
    python("-m", "build", cwd=repository, seconds=300)
    wheel, sdist = (next(repository.glob(pattern)) for pattern in ("dist/*.whl", "dist/*.tar.gz"))
    return {"wheel": wheel, "sdist": sdist, "git": f"git+file://{repository}"}


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_an_install_trains_and_offers_the_presets(source, sources, tmp_path):
    """The environment borrows the dependencies, which take gigabytes. The hook of the editable install stays out."""
    venv.create(tmp_path / "env", with_pip=True)
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    programs, options = tmp_path / "env/bin", {"cwd": tmp_path, "env": {"PYTHONPATH": ""}, "seconds": 300}
    run(programs / "pip", "install", "--no-deps", sources[source], **options)
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    code = "import dszero_configs as a, hydra_plugins.dszero_presets as b; print(a.__file__, b.__file__)"
    assert run(programs / "python", "-c", code, **options).count(str(site)) == 2

    overrides = ["strategy=dszero_stage_3", "callbacks=gradient_monitor", "trainer.max_steps=2", "sample.tokens=1"]
    assert "ZeRO stage 3" in run(programs / "dszero", "train", *overrides, **options)
    project = [ROOT / "examples/hydra_project/train.py", "+dszero/strategy=stage_3_offload", "--cfg=job"]
    assert "parameters: cpu" in run(programs / "python", *project, **options)
