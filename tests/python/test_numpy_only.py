"""Each part of the package once, with no framework but NumPy, and the native module against its stub."""

import ast
import hashlib
import inspect
import shutil
from pathlib import Path

import mega_loader
import numpy as np
import pytest
from mega_loader import MegaTensorsMetadata, _native
from support.models import FIXTURES, hash_arrays, hashes, read_digests


def test_each_way_of_loading_gives_the_same_arrays(publish):
    model = publish("m")
    expected = hashes(model.digests)
    state = mega_loader.load_state_dict(model.url, framework="numpy")
    assert hash_arrays(state) == expected
    assert hash_arrays(mega_loader.iter_tensors(model.url, framework="numpy")) == expected
    with mega_loader.mega_open(model.url, "numpy") as opened:
        assert hash_arrays({name: opened.get_tensor(name) for name in expected}) == expected
        assert np.array_equal(opened.get_slice("layers.1.w0")[90:7:-3], state["layers.1.w0"][90:7:-3])
    destinations = {name: np.zeros_like(array) for name, array in state.items()}
    assert mega_loader.load_into(model.url, destinations) == ([], [])
    assert hash_arrays(destinations) == expected


def test_a_model_is_saved_converted_and_pushed(tmp_path):
    arrays = {"w": np.arange(6, dtype=np.float32).reshape(2, 3)}
    Path("saved").mkdir()
    mega_loader.save_file(arrays, "saved/model.safetensors")
    assert hashes(read_digests(tmp_path / "saved")) == hash_arrays(arrays)
    mega_loader.convert_model("saved", "converted", metadata={"acme.sizes": (1, 2), "acme.huge": 1 << 70})
    mega_loader.push("converted", "pushed")
    with mega_loader.mega_open("pushed", "numpy") as opened:
        [metadata] = opened.metadata().values()
        assert (metadata["acme.sizes"], metadata["acme.huge"]) == ([1, 2], 2.0**70)
        assert np.array_equal(opened.get_tensor("w"), arrays["w"])


def test_footers_and_sidecars_keep_their_bytes(tmp_path):
    """The hashes pin each choice of the writers, such as the type of an empty list, and the padding."""
    values = {"text": "é", "n": 1 << 40, "minus": [1, -1], "x": float("inf"), "flag": True, "grid": [[], [1], ["a"]]}
    weights = shutil.copyfile(FIXTURES / "mega/overlay/model.mega", tmp_path / "model.mega")
    mega_loader.append_footer_overlay(weights, values, generation=7)
    assert MegaTensorsMetadata.from_file(weights).metadata["grid"] == values["grid"]
    assert hashlib.sha256(weights.read_bytes()).hexdigest()[:32] == "d4d85b851e3fe85aad37be59cd67b6b1"

    sidecar, keys = tmp_path / "cache.megakv", np.arange(6, dtype=np.float16).reshape(2, 3)
    entry = {"name": "k", "data": keys, "shape": keys.shape, "logical_dtype": "F16", "layer_id": 3, "kv_role": 1}
    mega_loader.write_kv_cache(sidecar, [entry, entry | {"name": "v", "checksum_type": 1}], metadata=values)
    assert np.array_equal(mega_loader.load_kv_tensor(sidecar, "v", framework="numpy"), keys)
    assert hashlib.sha256(sidecar.read_bytes()).hexdigest()[:32] == "2d676c395300dee8b11044c2af0aa963"


def is_public(name):
    return not name.startswith("_")


def declarations(parent):
    """The stub's functions, classes and attributes directly in `parent`, by name."""
    named = {node.name: node for node in parent.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    return named | {node.target.id: node for node in parent.body if isinstance(node, ast.AnnAssign)}


STUB = ast.parse(Path(mega_loader.__file__).with_name("_native.pyi").read_text())


@pytest.mark.parametrize("name", ["", *(name for name in _native.__all__ if inspect.isclass(getattr(_native, name)))])
def test_the_stub_has_the_names_and_parameters_of_the_native_module(name):
    actual = getattr(_native, name) if name else _native
    declared = declarations(declarations(STUB)[name] if name else STUB)
    assert set(filter(is_public, declared)) == set(filter(is_public, vars(actual)))
    for member, node in declared.items():
        if not isinstance(node, ast.FunctionDef) or node.decorator_list:
            continue
        function = actual if member == "__new__" else getattr(actual, member)
        parameters = [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
        positional = [one.name for one in parameters if one.kind != one.KEYWORD_ONLY]
        keywords = [one.name for one in parameters if one.kind == one.KEYWORD_ONLY]
        assert positional == [one.arg for one in node.args.args if one.arg not in ("self", "cls")], member
        assert keywords == [one.arg for one in node.args.kwonlyargs], member
