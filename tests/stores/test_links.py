"""Addresses that are copied from a browser or from another tool. The real hosts are only named: a proxy on loopback
gets their requests, and forwards none."""

from urllib.parse import urlsplit

import pytest
from support.command import fails, listed, load, mega
from support.models import read_digests, write_model


@pytest.fixture(autouse=True)
def proxy(store, monkeypatch):
    for name in ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"):
        monkeypatch.setenv(name, store.url)
        monkeypatch.setenv(name.lower(), store.url)
    monkeypatch.setenv("MEGA_RETRY_TIMEOUT", "0.1")
    return store


@pytest.mark.parametrize("host", ["https://huggingface.co", "https://hf.co", "the mirror"])
def test_pages_of_the_hub_load_as_their_repository(hub, model, host):
    inner = write_model(model.folder / "sub folder", 1, 1, 1000)
    hub.publish()
    page, shard = f"{hub.front.url if host == 'the mirror' else host}/org/name", model.shard(1)
    for tail in ("", "/", "?library=transformers", "/tree/main", f"/tree/{hub.commit}"):
        assert load(page + tail)["tensors"] == model.digests
    assert load(f"{page}/tree/main/sub%20folder")["tensors"] == inner
    assert load(f"{page}/blob/main/{shard.name}")["tensors"] == read_digests(shard)
    assert all(cached["source"].startswith("hf://org/name") for cached in listed())
    assert "hf://org/name" in [pinned["source"] for pinned in mega("cache", "pin", page)["models"]]


def test_a_download_link_of_the_hub_stays_plain_http(hub, model):
    shard, link = model.shard(1), f"{hub.front.url}/org/name/resolve"
    assert load(f"{link}/{hub.commit}/{shard.name}?download=true")["tensors"] == read_digests(shard)
    assert not any(request.path.startswith("/api/") for request in hub.front.log)
    hub.front.script = lambda handler: handler.refuse(401, "GatedRepo")
    assert "`hf://org/name@v1/m.safetensors`" in fails("access_denied", "load", f"{link}/v1/m.safetensors")


@pytest.mark.parametrize("kind", ["models", "datasets", "spaces", "kernels"])
def test_each_kind_of_repository_loads_by_its_url_and_its_page(hub, model, kind):
    hub.repository, shard = f"{kind}/org/name", model.shard(1)
    assert load(f"hf://{kind}/org/name")["tensors"] == model.digests
    assert load(f"https://huggingface.co/{kind}/org/name/blob/main/{shard.name}")["tensors"] == read_digests(shard)
    assert f"hf://{hub.repository.removeprefix('models/')}" in [cached["source"] for cached in listed()]


def test_what_is_no_repository_of_the_hub_is_refused_before_any_request(store, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", store.url)
    for page in ("https://huggingface.co/buckets/o/n", "https://hf.co/buckets/o/n/tree/a", "hf://buckets/o/n"):
        assert "/resolve/" in fails("unsupported", "load", page)
    assert "hf://datasets/" in fails("invalid_argument", "load", "hf://dataset/o/n")
    assert not store.log
    digests = write_model(store.root / "buckets/o/n/resolve", 1, 1, 1000)
    assert load(f"{store.url}/buckets/o/n/resolve/")["tensors"] == digests


@pytest.mark.parametrize("scheme", ["s3a", "s3n", "S3A"])
def test_hadoop_s_schemes_are_s3(publish, scheme):
    model = publish("a")
    assert load(f"{scheme}://models/a/")["tensors"] == model.digests
    assert load(model.url)["stats"]["bytes_fetched"] == 0


@pytest.mark.parametrize("status, kind", [(403, "access_denied"), (404, "not_found")])
@pytest.mark.parametrize("address", ["models.s3.eu-west-1.amazonaws.com/a", "s3.amazonaws.com/models/a"])
@pytest.mark.parametrize("tail", ["", "/", "/model.safetensors"])
def test_a_bucket_s_web_address_that_fails_gives_its_s3_spelling(proxy, address, tail, status, kind):
    proxy.script = lambda handler: handler.refuse(status, "Refused")
    assert f"`s3://models/a{tail}`" in fails(kind, "load", f"http://{address}{tail}")


def test_public_and_presigned_addresses_of_a_bucket_stay_plain_http(proxy, publish):
    def serve(handler):
        handler.path = f"/models{urlsplit(handler.path).path}"

    model, proxy.script = publish("a"), serve
    address = f"http://models.s3.eu-west-1.amazonaws.com/a/{model.shard(1).name}"
    for url in (address, f"{address}?X-Amz-Signature=made-up"):
        assert load(url)["tensors"] == read_digests(model.shard(1))
    proxy.script = lambda handler: handler.refuse(403, "AccessDenied")
    message = fails("access_denied", "load", f"{address}?X-Amz-Signature=made-up")
    assert "expired" in message and "s3://" not in message


@pytest.mark.parametrize(
    "page, spelling",
    [
        ("eu-west-1.console.aws.amazon.com/s3/buckets/models?region=eu-west-1&prefix=a%2Fb/", "s3://models/a/b/"),
        ("s3.console.aws.amazon.com/s3/object/models?prefix=a/m.gguf", "s3://models/a/m.gguf"),
        ("console.cloud.google.com/storage/browser/models/a;tab=objects?project=p", "gs://models/a"),
    ],
)
def test_a_console_s_page_gives_its_spelling_without_a_request(proxy, page, spelling):
    assert f"`{spelling}`" in fails("invalid_argument", "load", f"http://{page}") and not proxy.log
