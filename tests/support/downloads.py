"""`python -m tests.support.downloads` fills the tests' cache, so that no test waits for it."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.browser import find_chromium
from tests.support.debian import debian_program
from tests.support.granite import granite_gguf
from tests.support.models import REPOSITORIES, safetensors_folder

if __name__ == "__main__":
    with ThreadPoolExecutor(3) as pool:
        downloads = [
            pool.submit(lambda: [safetensors_folder(name) for name in REPOSITORIES]),
            pool.submit(granite_gguf),
            pool.submit(find_chromium),
            pool.submit(debian_program, "docker-registry", "docker-registry"),
            pool.submit(debian_program, "promtool", "prometheus"),
        ]
    for download in downloads:
        try:
            download.result()
        except pytest.skip.Exception as reason:
            print(reason)
