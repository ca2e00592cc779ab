"""Scripts for a wire in front of S3, which change the times that the store reports."""

import re
import time
from datetime import datetime, timedelta, timezone
from email.utils import format_datetime, parsedate_to_datetime

DAY = timedelta(days=1)


def timestamp(moment):
    """As in the listings of S3 and Google."""
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def move_listed_times(exchange, move):
    """Passes the time of each listed object, upload and part through `move`."""

    def replace(found):
        moment = datetime.fromisoformat(found[2].decode().replace("Z", "+00:00"))
        return found[1] + timestamp(move(moment)).encode()

    if exchange.action.startswith("list"):
        exchange.reply = re.sub(rb"(<LastModified>|<Initiated>)([^<]+)", replace, exchange.reply)


def move_header(exchange, name, move):
    if name in exchange.reply_headers:
        moment = parsedate_to_datetime(exchange.reply_headers[name])
        exchange.reply_headers[name] = format_datetime(move(moment), usegmt=True)


def a_day_old(site):
    """A script under which all that `site` holds by now was written a day earlier. What comes later keeps its time."""
    listing = site.minio.client.list_objects_v2(Bucket="models", Prefix=f"{site.prefix}/")
    etags, now = {item["ETag"] for item in listing.get("Contents", [])}, datetime.now(timezone.utc)
    time.sleep(0.02)  # The times of MinIO's files may lag by a tick of the kernel's clock.

    def move(moment):
        return moment - DAY if moment <= now else moment

    def script(exchange):
        exchange.forward()
        move_listed_times(exchange, move)
        # A header has whole seconds, which alone cannot tell the old objects from the new.
        if exchange.reply_headers.get("etag") in etags:
            move_header(exchange, "last-modified", move)

    return script


def clock_ahead_by(offset):
    """A script for a store whose clock is wrong."""

    def move(moment):
        return moment + offset

    def script(exchange):
        exchange.forward()
        move_listed_times(exchange, move)
        move_header(exchange, "last-modified", move)
        move_header(exchange, "date", move)

    return script
