import os
import shutil
import subprocess

import pytest


@pytest.fixture(scope="session")
def namespaces():
    """Skips the test where it cannot make hosts."""
    if os.geteuid() != 0:
        pytest.skip("making network namespaces needs root")
    if missing := [tool for tool in ("ip", "ss", "unshare", "nsenter") if not shutil.which(tool)]:
        pytest.skip(f"needs {', '.join(missing)}, from iproute2 and util-linux")
    trial = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "true"]
    if subprocess.run(trial, capture_output=True).returncode:
        pytest.skip("this container may not make namespaces")
