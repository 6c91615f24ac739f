import os
import tempfile
from pathlib import Path

import pytest

from draftgate.host.rocm import device_problem

NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="changes user and owners")


@pytest.fixture
def dev():
    """A /dev with two GPUs. Not under tmp_path, which another user cannot enter."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o755)
        (folder / "dri").mkdir()
        for device in ("kfd", "dri/renderD128", "dri/renderD129"):
            (folder / device).touch()
            (folder / device).chmod(0o660)
        yield folder


def own(dev, groups):
    for device, group in groups.items():
        os.chown(dev / device, 0, group)


def problem_for_nobody(dev, groups=()):
    before = os.getgroups()
    os.setgroups(list(groups))
    os.setegid(NOBODY)
    os.seteuid(NOBODY)
    try:
        return device_problem(dev)
    finally:
        os.seteuid(0)
        os.setegid(0)
        os.setgroups(before)


def test_devices_that_open_are_no_problem(dev):
    assert device_problem(dev) is None


def test_a_missing_kfd_names_the_flag_and_the_kubernetes_resource(dev):
    (dev / "kfd").unlink()
    problem = device_problem(dev)
    assert f"{dev}/kfd is missing" in problem
    assert "--device /dev/kfd" in problem
    assert "amd.com/gpu" in problem


def test_a_dri_with_no_render_node_names_the_flag(dev):
    for node in (dev / "dri").iterdir():
        node.unlink()
    assert f"{dev}/dri/renderD* is missing" in device_problem(dev)
    (dev / "dri").rmdir()
    assert "--device /dev/dri" in device_problem(dev)


def test_wsl_needs_no_kfd(tmp_path):
    (tmp_path / "dxg").touch()
    assert device_problem(tmp_path) is None


@needs_root
def test_closed_devices_name_every_group_to_add_and_adding_them_cures_it(dev):
    own(dev, {"kfd": 993, "dri/renderD128": 44, "dri/renderD129": 44})
    problem = problem_for_nobody(dev)
    assert "`--group-add 44 --group-add 993`" in problem
    assert "deviceGroups: [44, 993]" in problem
    assert "`--group-add 993`" in problem_for_nobody(dev, groups=[44])
    assert problem_for_nobody(dev, groups=[44, 993]) is None


@needs_root
def test_one_gpu_that_opens_is_enough(dev):
    own(dev, {"kfd": 993, "dri/renderD128": 44, "dri/renderD129": 993})
    assert problem_for_nobody(dev, groups=[993]) is None


@needs_root
def test_no_group_is_suggested_when_the_group_may_not_write(dev):
    own(dev, {"kfd": 993, "dri/renderD128": 44})
    (dev / "kfd").chmod(0o600)
    problem = problem_for_nobody(dev, groups=[44])
    assert "--group-add 993" not in problem
    assert "mode 0660" in problem
