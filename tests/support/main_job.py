"""Has an installed mega load a model from a loopback store, cold and warm. For scripts/check-packages.

usage: python -m support.main_job PROGRAM [PYTHON]
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from servers.simstore import SimStore

from support import models

URL = "s3://models/llama/"
IN_PYTHON = f"""
import hashlib, json, mega_loader, pathlib, sys
package = pathlib.Path(mega_loader.__file__).parent
assert package.is_relative_to(sys.prefix) and (package / "py.typed").exists(), package
arrays = mega_loader.load_state_dict("{URL}", framework="numpy", cache_dir="another-cache")
print(json.dumps({{name: hashlib.sha256(array.tobytes()).hexdigest() for name, array in arrays.items()}}))
"""


def check(home, program, python=None):
    digests = models.write_model(home / "store/models/llama")
    with SimStore(home / "store") as store:
        env = {"HOME": str(home), "PATH": os.defpath, **store.s3_env()}

        def output(*command):
            return json.loads(subprocess.check_output(command, env=env, cwd=home, timeout=240))

        cold, warm = (output(program, "load", URL, "--digest", "--json") for _ in range(2))
        assert cold["tensors"] == warm["tensors"] == digests
        assert cold["stats"]["bytes_fetched"] > 0 and warm["stats"]["bytes_fetched"] == 0
        print(f"{program}: {len(digests)} digests match, cold and warm")
        if python:
            assert output(python, "-c", IN_PYTHON) == models.hashes(digests)
            print(f"{python}: {len(digests)} digests match")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        check(Path(folder), *sys.argv[1:])
