"""What the real torch_npu does as it loads, on a machine with no NPU and no NNAL."""

import os
import subprocess
import sys

from agentrl.config.engine import EngineConfig
from agentrl.preflight.doctor.installation import engines_python, this_python
from agentrl.preflight.doctor.versions import check_engine, check_trainer
from tests.engines.test_ascend_launch import BOTH, TRAINERS
from tests.preflight.test_doctor import ENGINE, install

SPY = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
char *getenv(const char *name) {
    dprintf(1, "%s\n", name);
    return ((char *(*)(const char *))dlsym(RTLD_NEXT, "getenv"))(name);
}
"""


def test_no_launch_variable_is_read_before_a_device_is_claimed(tmp_path):
    spy = tmp_path / "spy.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", spy], input=SPY.encode(), check=True
    )
    code = "import agentrl.run.launcher as it; it.device_count('npu')"
    environment = os.environ | {"LD_PRELOAD": str(spy)}
    read = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).split()
    assert "ASCEND_HOME_PATH" in read and not set(read) & {*TRAINERS, *BOTH}


def test_doctor_loads_it_and_misses_the_npus():
    found = this_python()
    assert check_trainer(found, needs_npus=False).passed
    assert "finds no NPU" in check_trainer(found, needs_npus=True).text


def test_doctor_misses_nnal(tmp_path):
    install(tmp_path, {"vllm_ascend": ENGINE["vllm_ascend"]})
    config = EngineConfig(
        kind="vllm", python=sys.executable, variables={"PYTHONPATH": str(tmp_path)}
    )
    passed, text = check_engine(engines_python(config), on_ascend=True)
    assert not passed and "cannot load NNAL" in text and "libatb.so" in text
