"""Fills a site with boto3, with each kind of checksum that S3 keeps or with none."""

import functools

import boto3
from botocore.config import Config
from servers.stores import files_below


@functools.cache
def connect(endpoint, region, key, secret, checksums):
    config = Config(request_checksum_calculation=checksums)
    keys = {"aws_access_key_id": key, "aws_secret_access_key": secret}
    return boto3.client("s3", region, endpoint_url=endpoint, config=config, **keys)


def client_for(minio, endpoint=None, checksums="when_supported"):
    """With "when_required", it sends only the checksums that it is asked for, as boto3 did before 1.36."""
    env = minio.env
    keys = env["AWS_ACCESS_KEY_ID"], env["AWS_SECRET_ACCESS_KEY"]
    return connect(endpoint or env["AWS_ENDPOINT_URL"], env["AWS_REGION"], *keys, checksums)


class Multipart:
    """An upload that has begun. `kind` is S3's type of checksum: COMPOSITE or FULL_OBJECT."""

    def __init__(self, site, name, algorithm=None, kind=None):
        self.client, self.parts = client_for(site.minio, checksums="when_required"), []
        self.algorithm = {"ChecksumAlgorithm": algorithm} if algorithm else {}
        self.kind = {"ChecksumType": kind} if kind else {}
        target = {"Bucket": "models", "Key": f"{site.prefix}/{name}"}
        begun = self.client.create_multipart_upload(**target, **self.algorithm, **self.kind)
        self.target = target | {"UploadId": begun["UploadId"]}

    def add(self, data):
        number = len(self.parts) + 1
        reply = self.client.upload_part(**self.target, **self.algorithm, PartNumber=number, Body=data)
        receipt = {name: value for name, value in reply.items() if name == "ETag" or name.startswith("Checksum")}
        self.parts.append(receipt | {"PartNumber": number})

    def complete(self):
        self.client.complete_multipart_upload(**self.target, **self.kind, MultipartUpload={"Parts": self.parts})

    def abort(self):
        self.client.abort_multipart_upload(**self.target)


def upload_by_default(site, folder, endpoint=None):
    """As boto3 does by itself: with CRC-32, and in parts of 8 MiB with a composite checksum above that size."""
    for name, path in files_below(folder):
        client_for(site.minio, endpoint).upload_file(str(path), "models", f"{site.prefix}/{name}")


def upload_whole(site, folder, algorithm=None):
    """Each file in one request. With no algorithm, its only checksum is its ETag, which is its MD5."""
    client = client_for(site.minio, checksums="when_required")
    checksum = {"ChecksumAlgorithm": algorithm} if algorithm else {}
    for name, path in files_below(folder):
        client.put_object(Bucket="models", Key=f"{site.prefix}/{name}", Body=path.read_bytes(), **checksum)


def upload_in_parts(site, folder, algorithm=None, kind=None, cuts=()):
    """Each file in parts that end at the offsets `cuts`. With no algorithm, it has no checksum at all."""
    for name, path in files_below(folder):
        data, upload = path.read_bytes(), Multipart(site, name, algorithm, kind)
        starts = [0, *(cut for cut in cuts if cut < len(data))]
        for start, end in zip(starts, [*starts[1:], len(data)], strict=True):
            upload.add(data[start:end])
        upload.complete()
