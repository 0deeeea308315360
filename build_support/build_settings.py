"""What a build is asked for, and where one is refused. It needs nothing but Python itself."""

from __future__ import annotations

import os
import platform
import sys
import sysconfig


def refuse_unsupported() -> None:
    """Exits with a message on a platform where the kernels could not be built or loaded."""
    if sys.platform == "win32":
        raise SystemExit("torchrand does not support Windows. Install it under WSL 2.")
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        raise SystemExit(
            "torchrand does not support free-threaded Python, since its kernels rely on the GIL. "
            "Install it with an ordinary build of Python, whose version does not end in 't'."
        )


def cuda() -> str:
    """TORCHRAND_CUDA, which is empty if it is unset."""
    setting = os.environ.get("TORCHRAND_CUDA", "")
    if setting not in ("", "0", "1", "pypi"):
        raise SystemExit(f"TORCHRAND_CUDA must be 0, 1, pypi or unset, not {setting!r}")
    return setting


def target_this_mac() -> None:
    """A universal Python would compile each source for both architectures, and for an old macOS."""
    if sys.platform == "darwin":
        oldest = os.environ.setdefault("MACOSX_DEPLOYMENT_TARGET", "14.0")  # as torch's wheels
        os.environ.setdefault("ARCHFLAGS", f"-arch {platform.machine()}")
        os.environ.setdefault("_PYTHON_HOST_PLATFORM", f"macosx-{oldest}-{platform.machine()}")


def jobs() -> int:
    return int(os.environ.get("MAX_JOBS", os.cpu_count() or 1))


if __name__ == "__main__":
    refuse_unsupported()
