"""A GPU without a card: Mesa's software Vulkan device, and an engine that is built for it."""

import subprocess
from pathlib import Path

from tests.support.commands import stoker
from tests.support.conda import conda_prefix
from tests.support.engines import listed, write_program
from tests.support.models import TEST_CACHE, filling_cache

_PREFIX = TEST_CACHE / "lavapipe"
_PACKAGES = ("mesa-lavapipe", "shaderc", "libvulkan-headers", "libvulkan-loader", "spirv-headers")
# The device needs neither optional extensions nor optimised shaders, and both are slow to compile.
_PLAIN_GLSLC = rf"""#!/bin/sh
for word; do shift; [ "$word" = -O ] || set -- "$@" "$word"; done
case "$*" in *feature-tests*)
    sed -n 's/^#extension \([A-Za-z0-9_]*\).*/extension not supported: \1/p' "$word" >&2
    exit 1
esac
exec '{_PREFIX}/bin/glslc' "$@"
"""


def software_gpu():
    """Returns the variables under which stoker runs on it. The first call compiles the engine."""
    conda_prefix(_PREFIX.name, "glslc", *_PACKAGES)
    driver = next(_PREFIX.glob("share/vulkan/icd.d/lvp_icd*.json"))
    # ggml passes over a device of the type CPU unless it is named.
    device = {"VK_ICD_FILENAMES": str(driver), "GGML_VK_VISIBLE_DEVICES": "0"}
    env = device | {"STOKER_HOME": TEST_CACHE / "built-vulkan", "STOKER_ENGINE": ""}
    with filling_cache("built-vulkan"):
        if not _built(env):
            write_program(_PREFIX / "plain/bin/glslc", _PLAIN_GLSLC)
            tools = env | {"CMAKE_PREFIX_PATH": f"{_PREFIX}/plain:{_PREFIX}"}
            stoker("engine", "build", "--backend", "vulkan", "--force", env=tools, timeout=3600)
    return device | {"STOKER_ENGINE": _built(env)}


def faulty_card(folder):
    """Returns the variable that puts `vulkan_faults.c` between the engine and the device."""
    source, library = Path(__file__).with_name("vulkan_faults.c"), folder / "faults.so"
    command = ["cc", "-shared", "-fPIC", f"-I{_PREFIX}/include", source, "-o", library, "-ldl"]
    subprocess.run(command, check=True)
    return {"LD_PRELOAD": library}


def _built(env):
    return next((e["command"][0] for e in listed(env).values() if e.get("kind") == "built"), None)
