"""`dszero doctor`."""

import re

import pytest
import torch

from dszero.cli import doctor, doctor_ranks, doctor_training
from tests.support.commands import python
from tests.support.processes import ROOT


def test_the_tested_versions_are_those_that_the_tests_install():
    pins = dict(re.findall(r"^(\S+)==([\d.]+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE))
    assert doctor.TESTED.items() <= pins.items()


def test_a_version_is_tested_untested_or_unsupported(tmp_path, monkeypatch):
    for name, version in {"lightning": "2.3.0", "deepspeed": "0.20.99"}.items():
        (folder := tmp_path / f"{name}-{version}.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    found = {each.subject: (each.is_fatal, each.fix) for each in doctor._versions()}
    assert found["lightning"] == (True, "pip install lightning==2.6.6")
    assert found["deepspeed"] == (False, "if something goes wrong, pip install deepspeed==0.20.3")


@pytest.mark.slow
def test_this_machine_is_sound(tmp_path):
    output = python("-m", "dszero", "doctor", cwd=tmp_path)
    for subject in ("devices", "backend", "compiler", "libaio", "native op", "collective"):
        assert re.search(rf"^ok +{subject}", output, re.MULTILINE), output


@pytest.mark.slow
def test_each_failure_comes_with_its_fix(tmp_path):
    broken = {"CXX": "absent-c++", "GLOO_SOCKET_IFNAME": "absent0"}
    output = python("-m", "dszero", "doctor", cwd=tmp_path, env=broken, succeeds=False)
    assert re.search(r"^warn +compiler .*absent-c\+\+.*\n +Fix: install g\+\+", output, re.MULTILINE)
    assert re.search(r"^FAIL +collective .*absent0.*\n +Fix: set GLOO_SOCKET_IFNAME", output, re.MULTILINE)
    assert len(re.findall(r"^(warn|FAIL)", output, re.MULTILINE)) == output.count("Fix:")


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.exhaustive
def test_each_feature_trains_as_ddp_does(tmp_path):
    output = python("-m", "dszero", "doctor", "--train", cwd=tmp_path, seconds=300)
    results = dict(re.findall(r"^\| (.+?) +\| (ok|skip|FAIL) ", output, re.MULTILINE))
    assert results.keys() == doctor_ranks.features(False, "").keys()
    assert {results[name] for name in ("stage 3", "sharded checkpoint", "parameter offload", "torch.compile")} == {"ok"}


PLANTED = """
import os, time
from dszero.cli import doctor_ranks

def compare(feature, *_):
    stage = feature.settings["stage"]
    if stage == 1 and os.environ["LOCAL_RANK"] == "1":
        {fault}
    doctor_ranks.dist.barrier()
    return stage != 3, "compared"

doctor_ranks._compare = compare
doctor_ranks.main()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "detail"),
    [
        ("raise ValueError('the planted\\nfault')", "ValueError: the planted fault"),
        ("os.kill(os.getpid(), 9)", "rank 1 was killed by signal 9"),
        ("time.sleep(600)", "no result in 45 s"),
    ],
    ids=["raises", "dies", "hangs"],
)
@pytest.mark.exhaustive
def test_a_feature_that_fails_gets_its_row_and_the_rest_go_on(fault, detail, monkeypatch):
    stages = dict(list(doctor_ranks.features(False, "").items())[:4])
    monkeypatch.setattr(doctor_training, "features", lambda *_: stages)
    monkeypatch.setattr(doctor_training, "_RANK", PLANTED.format(fault=fault))
    monkeypatch.setattr(doctor_training, "_SECONDS_PER_FEATURE", 45)
    rows = list(doctor_training.rows(torch.device("cpu"), 2))
    assert [row.result for row in rows] == ["ok", "FAIL", "ok", "FAIL"] and rows[1].detail == detail
