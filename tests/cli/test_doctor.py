"""`dszero doctor`."""

import re

import pytest

from dszero.cli import doctor
from tests.support.commands import python
from tests.support.processes import ROOT


def test_the_tested_versions_are_those_that_the_tests_install():
    pins = dict(re.findall(r"^(\S+)==([\d.]+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE))
    assert doctor.TESTED.items() <= pins.items()


def test_a_version_is_tested_untested_or_unsupported(tmp_path, monkeypatch):
    for name, version in {"lightning": "2.5.0", "deepspeed": "0.20.99"}.items():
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
