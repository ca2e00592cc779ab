"""Runs in a child process, so that it can be given a read-only cache. It reads a model by each function of the package.

Each line of its input is a function's name and keywords, as JSON. Each line of its output says what came of that.
"""

import hashlib
import json
import sys
import warnings

import mega_loader
import numpy as np


def load_state_dict(source, **settings):
    return mega_loader.load_state_dict(source, framework="numpy", **settings)


def iter_tensors(source, **settings):
    return dict(mega_loader.iter_tensors(source, framework="numpy", **settings))


def load_into(source, shapes, **settings):
    arrays = {name: np.zeros(shape, np.int16) for name, shape in shapes.items()}
    mega_loader.load_into(source, arrays, **settings)
    return arrays


def read(source, stats, **settings):
    with mega_loader.open_file(source, **settings) as file:
        data = file.read()
        stats.update(file.stats())
    return {"bytes": data}


def pread(source, offset, size, stats, **settings):
    buffer = bytearray(size)
    with mega_loader.open_file(source, **settings) as file:
        assert file.pread(buffer, offset) == size
        stats.update(file.stats())
    return {"bytes": buffer}


def answer(function, keywords):
    stats = {}
    try:
        found = globals()[function](**keywords, stats=stats)
    except mega_loader.MegaError as error:
        return {"error": {"kind": error.kind, "message": error.message}}
    return stats | {"hashes": {name: hashlib.sha256(data).hexdigest() for name, data in found.items()}}


if __name__ == "__main__":
    warnings.simplefilter("ignore", mega_loader.MegaWarning)
    for line in sys.stdin:
        print(json.dumps(answer(*json.loads(line))), flush=True)
