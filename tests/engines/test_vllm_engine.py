"""`vllm serve --load-format mega` from MinIO, in a real engine on the CPU. Run by scripts/test-vllm.

Each answer is compared with that of vLLM's default loader on a local folder. A start takes about a minute, so each
engine is asked many things.
"""

import contextlib
import re
import shutil
from pathlib import Path

import mega_loader
import pytest
import safetensors.torch
from servers.stores import unused_port
from support.command import listed, mega, wait_until
from support.engines import VLLM_FLAGS, Refused, running, vllm_serving
from support.llamas import edit_config, write_llama, write_lora
from support.models import size_of

MEGA = ("--load-format", "mega")
LORA = ("--enable-lora", "--max-lora-rank", "8")
# A layer takes two of mega's blocks, so that the bytes fetched tell which layers were.
SIZES = {"hidden_size": 256, "intermediate_size": 2560, "num_hidden_layers": 6, "num_attention_heads": 4}


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    """Two versions of a model whose config says "tied" while it has its own `lm_head`, and an adapter."""
    folder = tmp_path_factory.mktemp("local")
    for seed, name in enumerate(["first", "second"]):
        write_llama(folder / name, seed, "20MB", has_own_head=True, **SIZES)
    write_lora(folder / "adapter", SIZES["hidden_size"])
    return folder


@pytest.fixture(scope="module")
def env(local):
    """What vLLM learns about a model's class at its first start is kept for the others."""
    return {"VLLM_CACHE_ROOT": str(local / "vllm"), "TORCHINDUCTOR_CACHE_DIR": str(local / "inductor")}


@pytest.fixture
def serve(tmp_path_factory, env):
    def serve(model, *flags, **more):
        return vllm_serving(model, *flags, log=tmp_path_factory.mktemp("engine") / "log", env=env | more)

    return serve


@pytest.fixture(scope="module")
def expected(local, env):
    answers = {}
    adapter = ("--lora-modules", f"tuned={local / 'adapter'}")
    with vllm_serving(local / "first", *LORA, *adapter, log=local / "first.log", env=env) as server:
        answers["first"] = server.answer()
        answers["tuned"] = server.answer(model="tuned")
    with vllm_serving(local / "second", log=local / "second.log", env=env) as server:
        answers["second"] = server.answer()
    assert answers["first"] not in (answers["second"], answers["tuned"])
    return answers


def push(folder, source):
    return mega("push", folder, source)["version"]


def in_use():
    return {model["version"] for model in listed() if model["in_use"]}


def broken_copies(site, folder, tmp_path):
    """Sources that a reload must refuse, each with a part of the message."""
    shard = min(folder.glob("model-*.safetensors"))
    for name in ("flipped", "short", "holed"):
        push(folder, f"{site.source}{name}/")
    data = shard.read_bytes()
    site.put(f"flipped/{shard.name}", data[:-9] + bytes([data[-9] ^ 1]) + data[-8:])
    site.put(f"short/{shard.name}", data[:-9])
    site.minio.client.delete_object(Bucket="models", Key=f"{site.prefix}/holed/{shard.name}")

    other = shutil.copytree(folder, tmp_path / "other")
    edit_config(other, rms_norm_eps=0.5)
    push(other, f"{site.source}config/")
    tensors = mega_loader.load_state_dict(folder, tensor_filter=lambda name: name != "model.norm.weight")
    site.put("part/model.safetensors", safetensors.torch.save(dict(tensors)))

    messages = dict.fromkeys(["flipped", "short", "holed"], shard.name)
    messages |= {"config": "rms_norm_eps", "part": "model.norm.weight", "nothing": "nothing"}
    return {f"{site.source}{name}/": message for name, message in messages.items()}


def command_of_the_guide(source, server):
    guide = (Path(__file__).parents[2] / "docs/serving.md").read_text()
    command = re.search(r"^mega prefetch \S+ --watch .*?(?=^```)", guide, re.MULTILINE | re.DOTALL)[0]
    command = command.replace("s3://models/llama/", source).replace("http://127.0.0.1:8000", server.url)
    return command.replace("--watch", "--watch --interval 1s")


def test_an_engine_starts_from_a_url_and_reloads(site, local, expected, serve, tmp_path):
    source = f"{site.source}llama/"
    first = push(local / "first", source)
    second = push(local / "second", f"{site.source}next/")
    broken = broken_copies(site, local / "second", tmp_path)
    site.reset()
    with serve(source, *MEGA) as server:
        assert server.names() == [source]
        assert server.answer() == expected["first"]
        assert size_of(local / "first") < site.down < 1.1 * size_of(local / "first")
        assert in_use() == {first}

        for path, message in broken.items():
            logged = server.log.stat().st_size
            with pytest.raises(Refused, match=r"^500"):
                server.reload(weights_path=path)
            # vLLM takes the names of files out of its replies.
            assert message.encode() in server.log.read_bytes()[logged:]
            assert server.answer() == expected["first"]

        server.reload(weights_path=f"{site.source}next/")
        assert server.answer() == expected["second"]
        assert second in in_use()
        server.reload(weights_path=source)
        assert server.answer() == expected["first"]
        assert in_use() == {first}

        with running(["sh", "-c", command_of_the_guide(source, server)], tmp_path / "watch.log"):
            push(local / "second", source)
            wait_until(lambda: server.answer() == expected["second"])
        server.reload(revision=first)
        assert server.answer() == expected["first"]

    site.reset()
    with serve(source, *MEGA) as server:
        assert server.answer() == expected["second"]
    assert not [request for request in site.seen("get") if request.name.endswith(".safetensors")]


def test_the_mega_format_with_adapters_from_urls(site, local, expected, serve, tmp_path):
    mega_loader.convert_model(local / "first", tmp_path / "converted", format="mega")
    push(tmp_path / "converted", f"{site.source}llama/")
    adapter = f"{site.source}adapters/tuned/"
    push(local / "adapter", adapter)
    flags = ("--lora-modules", f"at-start={adapter}")
    flags += ("--model-loader-extra-config", f'{{"adapters": "{site.source}adapters/"}}')
    with serve(f"{site.source}llama/", *MEGA, *LORA, *flags) as server:
        assert server.answer() == expected["first"]
        server.ask("/v1/load_lora_adapter", {"lora_name": "later", "lora_path": adapter})
        for name in ("at-start", "later", "tuned"):
            assert server.answer(model=name) == expected["tuned"]
        for name in ("unknown", "../adapters/tuned", adapter):
            with pytest.raises(Refused, match=r"^404"):
                server.answer(model=name)


def test_two_tensor_parallel_ranks(site, local, serve, tmp_path):
    """Their sums are in another order, so they have an answer of their own."""
    ranks = ("--tensor-parallel-size", "2")
    with serve(local / "second", *ranks) as server:
        answer = server.answer()
    push(local / "first", f"{site.source}first/")
    push(local / "second", f"{site.source}second/")
    broken = broken_copies(site, local / "first", tmp_path)
    site.reset()
    with serve(f"{site.source}second/", *MEGA, *ranks) as server:
        assert server.answer() == answer
        assert site.down < 1.1 * size_of(local / "second")
        for path in broken:
            with pytest.raises(Refused):
                server.reload(weights_path=path)
            assert server.answer() == answer
        server.reload(weights_path=f"{site.source}first/")
        assert server.answer() != answer
        server.reload(weights_path=f"{site.source}second/")
        assert server.answer() == answer


def test_each_node_of_a_pipeline_fetches_only_its_layers(site, local, expected, serve, env, tmp_path):
    push(local / "first", site.source)
    flags = (*MEGA, "--pipeline-parallel-size", "2", "--nnodes", "2", "--master-port", str(unused_port()))
    caches = [{"MEGA_CACHE_DIR": str(tmp_path / f"node-{number}")} for number in range(2)]
    follower = ["vllm", "serve", site.source, *VLLM_FLAGS, *flags, "--node-rank", "1", "--headless"]
    site.reset()
    with contextlib.ExitStack() as nodes:
        nodes.enter_context(running(follower, tmp_path / "follower.log", env | caches[1]))
        server = nodes.enter_context(serve(site.source, *flags, **caches[0]))
        # With any loader, an eager engine on the CPU skips the warm-up in which a stage makes its input buffers.
        server.ask("/collective_rpc", {"method": "execute_dummy_batch"})
        assert server.answer() == expected["first"]
    for cache in caches:
        [model] = listed(**cache)
        assert 0.45 < model["cached"] / model["size"] < 0.75
