"""setuptools' build backend, with requirements that are decided when the build starts.

Those in pyproject.toml are installed before any of our code runs. Asking for torch here instead
lets an unsupported platform be refused before gigabytes are downloaded.
"""

from __future__ import annotations

import build_settings
import cuda_toolkit
from setuptools.build_meta import *  # noqa: F403


def get_requires_for_build_sdist(config_settings: object = None) -> list[str]:
    build_settings.refuse_unsupported()
    return ["ninja", "torch>=2.11"]


def get_requires_for_build_wheel(config_settings: object = None) -> list[str]:
    toolkit = [cuda_toolkit.ON_PYPI] if build_settings.cuda() == "pypi" else []
    return [*get_requires_for_build_sdist(), *toolkit]


get_requires_for_build_editable = get_requires_for_build_wheel
