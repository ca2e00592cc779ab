"""The checksums that S3, Google and Azure keep: damage on the way is found, and `verified` says what was compared."""

import dataclasses
import functools
import hashlib
import json
import math
import re
import shutil
from pathlib import Path

import pytest
from mega_loader import CorruptError, iter_tensors, load_state_dict, mega_open
from servers.clouds import each
from servers.wire import INDEX, MANIFEST, Flip, in_turn
from support.command import (
    attempt,
    checked_by,
    fails,
    finish,
    listed,
    load,
    mega,
    outcome,
    prefetch,
    run,
    start,
    wait_until,
)
from support.models import BLOCK, contents, hash_arrays, hashes, shard_name, write_model
from support.uploads import upload_by_default, upload_in_parts, upload_whole

pytestmark = pytest.mark.filterwarnings("ignore::mega_loader.MegaWarning")

MIB = 1 << 20
CRCS, HASHES = ["CRC32", "CRC32C", "CRC64NVME"], ["SHA1", "SHA256"]
# Room for listings, headers and small files.
OVERHEAD = 400_000
# The lengths of replies with a header, and of those with blocks.
SHORT, LONG = range(MIB), range(MIB, 1 << 40)
# Where parts end, in a shard of 12 MB. No part but the last may be under 5 MiB.
ALIGNED, UNALIGNED = [8 * MIB], [5_300_001, 10_600_002]
UNEQUAL = {"as many as if they were equal": [5_300_000, 11_000_000], "fewer than if they were equal": [5_300_000]}


def in_parts(algorithm, kind, cuts):
    return functools.partial(upload_in_parts, algorithm=algorithm, kind=kind, cuts=cuts)


# What can be put together from the CRCs of blocks.
CRC_UPLOADS = {
    "defaults": upload_by_default,
    **{f"{name} whole": functools.partial(upload_whole, algorithm=name) for name in CRCS},
    **{f"{name} full object": in_parts(name, "FULL_OBJECT", UNALIGNED) for name in CRCS},
    "CRC32C composite": in_parts("CRC32C", "COMPOSITE", ALIGNED),
    "CRC32 composite unaligned": in_parts("CRC32", "COMPOSITE", UNALIGNED),
    "CRC32C composite unaligned": in_parts("CRC32C", "COMPOSITE", UNALIGNED),
}
UPLOADS = CRC_UPLOADS | {
    "MD5": upload_whole,
    **{f"{name} whole": functools.partial(upload_whole, algorithm=name) for name in HASHES},
    "SHA1 composite": in_parts("SHA1", "COMPOSITE", ALIGNED),
    "SHA256 composite unaligned": in_parts("SHA256", "COMPOSITE", UNALIGNED),
    **{f"unequal parts, {name}": in_parts("CRC32", "COMPOSITE", cuts) for name, cuts in UNEQUAL.items()},
}
WITH_AND_WITHOUT = {"defaults": upload_by_default, "MD5": upload_whole, "no checksum": upload_in_parts}


def for_uploads(*names, among=UPLOADS):
    return pytest.mark.parametrize("upload", [among[name] for name in names], ids=names)


@dataclasses.dataclass
class Sample:
    """One shard of three blocks, with an index and a configuration."""

    folder: Path
    digests: dict
    shard = shard_name(1, 1)
    # These lie wholly in the first block and in the last.
    first, last = "layers.1.w0", "layers.1.w3"

    @property
    def size(self):
        return (self.folder / self.shard).stat().st_size

    def flip(self, at=11_200_000, times=1):
        """By default in the last tensor."""
        return Flip((self.folder / self.shard).read_bytes()[at : at + 32], times)


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sample")
    yield Sample(folder, write_model(folder, shards=1, size=3_000_000))
    shutil.rmtree(folder)


@pytest.fixture
def source(site, sample):
    """`sample`, as boto3 uploads it by default."""
    upload_by_default(site, sample.folder)
    return site.source


def assert_checked(loaded, sample):
    assert loaded["tensors"] == sample.digests
    assert loaded["verified"] and checked_by(loaded) == {"store"}


def assert_unchecked(loaded, sample):
    assert loaded["tensors"] == sample.digests
    assert not loaded["verified"] and checked_by(loaded) == {"none"}


def hide_checksums(exchange):
    """Leaves nothing to check a reply against: without its request id, an ETag is not known to be an MD5."""
    exchange.forward()
    exchange.reply_headers = {name: value for name, value in exchange.reply_headers.items() if name[:6] != "x-amz-"}


@pytest.mark.sampled
@for_uploads(*UPLOADS)
def test_a_bit_that_flips_on_the_way_is_found_and_the_load_is_exact(site, sample, upload):
    upload(site, sample.folder)
    site.script = flip = sample.flip()
    assert_checked(load(site.source), sample)
    assert flip.count == 1
    warm = load(site.source)
    assert_checked(warm, sample)
    assert (warm["stats"]["requests"], warm["stats"]["bytes_fetched"]) == (1, 0)


@for_uploads("defaults", "CRC32C whole", "CRC64NVME full object", "CRC32 composite unaligned", "MD5", "SHA1 composite")
def test_a_sound_file_is_fetched_once_and_a_crc_takes_no_second_pass(site, sample, upload):
    upload(site, sample.folder)
    done = mega("prefetch", site.source)
    assert contents(done["models"][0]["path"]) == contents(sample.folder)
    assert done["stats"]["disk_reads"]["bytes"] < OVERHEAD or upload not in CRC_UPLOADS.values()
    assert_checked(load(site.source), sample)
    assert site.down < sample.size + OVERHEAD


@pytest.mark.parametrize("cuts", UNEQUAL.values(), ids=UNEQUAL)
def test_a_sound_file_of_unequal_parts_is_not_taken_for_damaged(site, sample, cuts):
    upload_in_parts(site, sample.folder, "CRC32", "COMPOSITE", cuts)
    assert_checked(load(site.source), sample)


@pytest.mark.parametrize("at", [BLOCK - 33, BLOCK, UNALIGNED[0] - 1, UNALIGNED[0], 12_000_000])
def test_a_flip_at_the_edge_of_a_block_or_a_part_is_found(site, sample, at):
    upload_in_parts(site, sample.folder, "CRC32", "COMPOSITE", UNALIGNED)
    site.script = flip = Flip(sample.flip(at).data, sizes=LONG)
    assert_checked(load(site.source), sample)
    assert flip.count == 1


@pytest.mark.parametrize("replies", [[SHORT], [LONG], [SHORT, LONG]], ids=["header", "first block", "both"])
def test_a_flip_that_renames_a_tensor_is_found(site, sample, source, replies):
    site.delete(INDEX)
    flips = [Flip(sample.last.encode(), sizes=sizes) for sizes in replies]
    site.script = in_turn(*flips)
    assert_checked(load(source), sample)
    assert any(flip.count for flip in flips)


def test_a_flip_that_breaks_a_header_spoils_no_later_run(site, sample, source):
    site.script = flip = Flip(b'"data_offsets"')
    assert outcome(source) in (sample.digests, "invalid_format", "corrupt") and flip.count == 1
    assert_checked(load(source), sample)


def flip_in_the_index(sample):
    """Changes the shard's name in the first entry."""
    return Flip(f'{sample.shard}", '.encode())


@for_uploads("defaults", "MD5")
def test_a_flip_in_the_index_is_found(site, sample, upload):
    upload(site, sample.folder)
    site.script = flip = flip_in_the_index(sample)
    assert outcome(site.source) == sample.digests and flip.count == 1
    assert contents(prefetch(site.source)) == contents(sample.folder)


def test_a_flip_in_an_index_with_no_checksum_spoils_no_later_run(site, sample):
    upload_in_parts(site, sample.folder)
    site.script = flip = flip_in_the_index(sample)
    assert outcome(site.source) in (sample.digests, "not_found", "invalid_format", "corrupt") and flip.count == 1
    assert outcome(site.source) == sample.digests
    assert contents(prefetch(site.source)) == contents(sample.folder)


@for_uploads("defaults", "MD5", "CRC64NVME whole", "SHA256 whole", "CRC32C composite")
def test_a_flip_in_a_small_companion_is_found(site, sample, upload):
    upload(site, sample.folder)
    site.script = flip = Flip(b'seed": 0')
    assert contents(prefetch(site.source)) == contents(sample.folder) and flip.count == 1


@pytest.mark.parametrize("command", ["load", "prefetch"])
@for_uploads("defaults", "SHA256 whole")
def test_a_flip_that_persists_is_corrupt_and_the_next_clean_run_works(site, sample, upload, command):
    upload(site, sample.folder)
    site.script = sample.flip(times=math.inf)
    assert sample.shard in fails("corrupt", command, site.source)
    assert site.down < 2 * (sample.size + OVERHEAD)
    assert outcome(site.source, MEGA_OFFLINE=1) in ("offline", "corrupt")
    site.script = None
    assert_checked(load(site.source), sample)


def test_a_flip_that_persists_under_an_etag_is_never_called_verified(site, sample):
    """A mismatch that repeats itself may also mean that the ETag is no MD5."""
    upload_whole(site, sample.folder)
    site.script = sample.flip(times=math.inf)
    loaded = attempt("load", site.source)
    assert loaded["error"]["kind"] == "corrupt" if "error" in loaded else not loaded["verified"]


def opaque_etags(site, headers):
    """A script under which each ETag is its MD5 backwards. Replies get `headers`, and lose those that are None."""

    def backwards(text):
        return re.sub(r"\b[0-9a-f]{32}\b", lambda found: found[0][::-1], text)

    def script(exchange):
        for name in exchange.headers.keys() & {"if-match", "if-none-match", "if-range"}:
            exchange.headers[name] = backwards(exchange.headers[name])
            site.sign(exchange)
        exchange.forward()
        if exchange.action == "list":
            exchange.reply = backwards(exchange.reply.decode()).encode()
        changed = exchange.reply_headers
        if "etag" in changed:
            changed = changed | headers | {"etag": backwards(changed["etag"])}
        exchange.reply_headers = {name: value for name, value in changed.items() if value is not None}

    return script


KMS = {"x-amz-server-side-encryption": "aws:kms", "x-amz-server-side-encryption-aws-kms-key-id": "made-up-key"}
NOT_MD5 = {
    "SSE-KMS": KMS,
    "DSSE-KMS": KMS | {"x-amz-server-side-encryption": "aws:kms:dsse"},
    "SSE-C": {"x-amz-server-side-encryption-customer-algorithm": "AES256"},
    "no request id": {"x-amz-request-id": None},
}


@pytest.mark.parametrize("sign", NOT_MD5)
def test_an_etag_that_only_looks_like_an_md5_is_not_compared(site, sample, sign):
    upload_whole(site, sample.folder)
    site.script = opaque_etags(site, NOT_MD5[sign])
    assert_unchecked(load(site.source), sample)
    assert contents(prefetch(site.source)) == contents(sample.folder)
    assert site.down < sample.size + OVERHEAD


def test_an_opaque_etag_that_nothing_gives_away_still_loads(site, sample):
    upload_whole(site, sample.folder)
    site.script = opaque_etags(site, {})
    assert_unchecked(load(site.source), sample)
    warm = load(site.source)
    assert_unchecked(warm, sample)
    assert (warm["stats"]["requests"], warm["stats"]["bytes_fetched"]) == (1, 0)
    assert contents(prefetch(site.source)) == contents(sample.folder)


def test_an_encrypted_object_is_checked_by_its_crc(site, sample):
    upload_whole(site, sample.folder, "CRC32")
    flip = sample.flip()
    site.script = in_turn(opaque_etags(site, KMS), flip)
    assert_checked(load(site.source), sample)
    assert flip.count == 1


REFUSED = {
    "HEAD": lambda exchange: exchange.method == "HEAD",
    "checksum mode": lambda exchange: "x-amz-checksum-mode" in exchange.headers,
}


@pytest.mark.parametrize("refused", REFUSED)
@pytest.mark.parametrize(("status", "code"), [(403, "AccessDenied"), (400, "InvalidArgument"), (501, "NotImplemented")])
def test_a_store_that_refuses_to_give_checksums_still_loads(site, sample, source, refused, status, code):
    site.script = lambda exchange: REFUSED[refused](exchange) and exchange.refuse(status, code)
    assert_unchecked(load(source), sample)
    assert contents(prefetch(source)) == contents(sample.folder)
    assert site.down < sample.size + OVERHEAD and len(site.log) < 30


def test_a_passing_failure_to_give_a_checksum_does_not_skip_the_check(site, sample, source):
    def fail_the_first_head(exchange):
        if exchange.method == "HEAD" and exchange.name == sample.shard and not failed:
            failed.append(exchange)
            exchange.refuse(503, "SlowDown")

    failed = []
    site.script = in_turn(fail_the_first_head, sample.flip())
    assert_checked(load(source), sample)
    assert failed


def test_with_no_checksum_nothing_is_called_verified_and_the_summary_says_what_to_do(site, sample):
    upload_in_parts(site, sample.folder, cuts=ALIGNED)
    assert_unchecked(load(site.source), sample)
    warm = load(site.source)
    assert_unchecked(warm, sample)
    assert (warm["stats"]["requests"], warm["stats"]["bytes_fetched"]) == (1, 0)
    assert_unchecked(load(site.source, "--verify"), sample)
    assert "mega manifest" in run("load", site.source).stdout
    mega("manifest", site.source)
    loaded = load(site.source)
    assert loaded["tensors"] == sample.digests and loaded["verified"] and checked_by(loaded) == {"manifest"}
    assert "mega manifest" not in run("load", site.source).stdout


def test_a_local_file_with_no_checksums_is_not_verified(sample):
    assert_unchecked(load(sample.folder), sample)


def test_one_shard_with_no_checksum_makes_the_load_unverified(site, tmp_path):
    digests = write_model(tmp_path / "model", shards=2, size=1000)
    upload_in_parts(site, tmp_path / "model")
    for name in (shard_name(1, 2), INDEX):
        site.put(name, (tmp_path / "model" / name).read_bytes())
    loaded = load(site.source)
    assert loaded["tensors"] == digests and not loaded["verified"]
    routes = {Path(route["file"]).name: route["checked_by"] for route in loaded["routes"]}
    assert routes == {shard_name(1, 2): "store", shard_name(2, 2): "none"}


@each("gs", "az")
@pytest.mark.parametrize("named", ["folder", "file"])
def test_the_checksums_of_google_and_azure_find_a_flip(cloud, sample, named):
    source = cloud.upload(sample.folder) + (sample.shard if named == "file" else "")
    cloud.script = flip = sample.flip()
    assert_checked(load(source), sample)
    assert flip.count == 1
    cloud.reset()
    assert_checked(load(source), sample)
    assert cloud.moved == 0


@each("gs", "az")
def test_the_checksums_of_google_and_azure_cover_companions(cloud, sample):
    source = cloud.upload(sample.folder)
    cloud.script = flip = Flip(b'seed": 0')
    assert contents(prefetch(source)) == contents(sample.folder) and flip.count == 1


@each("gs")
def test_googles_checksum_costs_no_request_and_a_flip_that_persists_is_corrupt(cloud, sample):
    source = cloud.upload(sample.folder)
    cloud.script = sample.flip(times=math.inf)
    assert sample.shard in fails("corrupt", "load", source)
    cloud.reset()
    assert_checked(load(source), sample)
    assert all(call.action.startswith("list") or call.query.get("alt") == "media" for call in cloud.log)


@each("az")
def test_a_blob_of_blocks_with_no_md5_loads_unverified(cloud, sample):
    blob = cloud.client.get_blob_client(sample.shard)
    blob.stage_block("only", (sample.folder / sample.shard).read_bytes())
    blob.commit_block_list(["only"])
    assert_unchecked(load(cloud.url(sample.shard)), sample)


@for_uploads("defaults", "MD5", "CRC64NVME whole")
def test_a_partial_read_fetches_nothing_extra_and_is_not_verified_until_the_file_is_whole(site, sample, upload):
    upload(site, sample.folder)
    part = {sample.first: sample.digests[sample.first]}
    for _ in ("cold", "warm"):
        loaded = load(site.source, "--include", sample.first)
        assert loaded["tensors"] == part and site.down < BLOCK + OVERHEAD and not loaded["verified"]
    assert_checked(load(site.source), sample)
    loaded = load(site.source, "--include", sample.first)
    assert loaded["tensors"] == part and loaded["verified"] and site.down < sample.size + OVERHEAD


def test_a_partial_read_is_checked_on_request(site, sample, source):
    site.script = flip = sample.flip()
    loaded = load(source, "--include", sample.last, "--verify")
    assert loaded["tensors"] == {sample.last: sample.digests[sample.last]} and flip.count == 1
    assert loaded["verified"] and checked_by(loaded) == {"store"}


@for_uploads("defaults", "MD5", "CRC64NVME whole")
def test_a_flip_that_a_partial_read_has_cached_is_found_by_the_load_that_completes_the_file(site, sample, upload):
    upload(site, sample.folder)
    site.script = flip = sample.flip()
    load(site.source, "--include", sample.last)
    assert flip.count == 1
    assert_checked(load(site.source), sample)


@each("s3")
@pytest.mark.parametrize("flips", [0, 1], ids=["sound", "flipped"])
def test_a_fetch_that_is_killed_and_resumed_is_checked_whole(cloud, sample, flips):
    def stall_after_the_first_block(call):
        if call.is_bulk and call.range.stop > BLOCK:
            call.cut(max(0, BLOCK - call.range.start), stalls=True)

    upload_by_default(cloud.site, sample.folder)
    flip = sample.flip(at=1_000_000, times=flips)
    cloud.script = in_turn(stall_after_the_first_block, flip)
    killed = start("prefetch", cloud.site.source)
    try:
        wait_until(lambda: any(model["cached"] >= BLOCK for model in listed()))
    finally:
        killed.kill()
        finish(killed)
    cloud.reset()
    assert_checked(load(cloud.site.source), sample)
    assert flip.count == flips and (flips or cloud.moved < sample.size - BLOCK + OVERHEAD)


def one_by_one(source, **settings):
    with mega_open(source, **settings) as model:
        return {name: model.get_tensor(name) for name in model.keys()}  # noqa: SIM118


@pytest.mark.parametrize("read", [iter_tensors, one_by_one, load_state_dict])
@pytest.mark.parametrize("limit", [None, 0], ids=["cached", "past the cache"])
def test_python_raises_before_the_last_tensor_of_a_damaged_file_is_taken(site, sample, source, read, limit):
    site.script = sample.flip(at=1_000_000, times=math.inf)
    with pytest.raises(CorruptError, match=sample.shard):
        dict(read(source, framework="numpy", cache_limit=limit))
    site.script = None
    assert hash_arrays(read(source, framework="numpy", cache_limit=limit)) == hashes(sample.digests)


def test_pythons_statistics_say_what_was_checked(site, sample, source):
    site.script, stats = sample.flip(), {}
    assert hash_arrays(load_state_dict(source, framework="numpy", stats=stats)) == hashes(sample.digests)
    assert stats["verified"] and not stats["stale"] and checked_by(stats) == {"store"}


def cache_as_an_earlier_release_did(site, cache, *scripts):
    """It asked for no checksums, and kept no note of them."""
    site.script = in_turn(hide_checksums, *scripts)
    prefetch(site.source)
    for note in cache.glob("v1/*/*/*.note"):
        if note.stem not in ("edges", "pieces"):
            note.unlink()
    site.script = None
    site.reset()


@for_uploads("defaults", "MD5", "CRC64NVME whole")
def test_what_an_earlier_release_cached_is_checked_once_and_not_fetched_again(site, sample, cache, upload):
    upload(site, sample.folder)
    cache_as_an_earlier_release_did(site, cache)
    assert_unchecked(load(site.source, MEGA_OFFLINE=1), sample)
    assert_checked(load(site.source), sample)
    assert contents(prefetch(site.source)) == contents(sample.folder) and site.down < OVERHEAD
    site.reset()
    assert_checked(load(site.source), sample)
    assert_checked(load(site.source, MEGA_OFFLINE=1), sample)
    prefetch(site.source)
    assert [exchange.action for exchange in site.log] == ["list", "list"]


@pytest.mark.parametrize("first_use", ["load", "prefetch"])
@for_uploads("defaults", "MD5")
def test_a_flip_that_an_earlier_release_cached_is_repaired(site, sample, cache, upload, first_use):
    upload(site, sample.folder)
    flips = [sample.flip(), Flip(b'seed": 0')]
    cache_as_an_earlier_release_did(site, cache, *flips)
    assert [flip.count for flip in flips] == [1, 1] and outcome(site.source, MEGA_OFFLINE=1) != sample.digests
    if first_use == "load":
        assert_checked(load(site.source), sample)
    assert contents(prefetch(site.source)) == contents(sample.folder)
    site.reset()
    assert_checked(load(site.source), sample)
    assert len(site.log) == 1


@pytest.mark.parametrize("place", ["data", "companion"])
@for_uploads(*WITH_AND_WITHOUT, among=WITH_AND_WITHOUT)
def test_a_manifest_has_the_right_hashes_though_a_reply_is_damaged(site, sample, upload, place):
    upload(site, sample.folder)
    site.script = flip = sample.flip() if place == "data" else Flip(b'seed": 0')
    mega("manifest", site.source)
    files = json.loads(site.get(MANIFEST))["files"]
    expected = {name: hashlib.sha256(data).hexdigest() for name, data in contents(sample.folder).items()}
    assert {name: entry["sha256"] for name, entry in files.items()} == expected and flip.count == 1
    assert outcome(site.source, MEGA_RETRY_TIMEOUT=1) == sample.digests


def test_no_manifest_is_written_of_bytes_that_fail_the_stores_checksum(site, sample, source):
    site.script = sample.flip(times=math.inf)
    assert sample.shard in fails("corrupt", "manifest", source)
    assert MANIFEST not in site.names()


@for_uploads("defaults", "MD5", "CRC64NVME full object")
def test_verify_takes_the_stores_checksums_and_reports_no_damage_on_the_way(site, sample, upload):
    upload(site, sample.folder)
    site.script = flip = sample.flip()
    report = mega("verify", site.source)
    assert report["verified"] and report["damaged"] == [] and flip.count == 1


def test_verify_names_a_file_that_fails_the_stores_checksum(site, sample, source):
    site.script = sample.flip(times=math.inf)
    report = attempt("verify", source)
    assert report["error"]["kind"] == "corrupt"
    assert [Path(item["file"]).name for item in report["damaged"]] == [sample.shard]


def test_verify_says_so_when_the_store_has_no_checksums(site, sample):
    upload_in_parts(site, sample.folder)
    assert "mega manifest" in fails("not_found", "verify", site.source)
