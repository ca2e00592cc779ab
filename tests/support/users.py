"""Made-up users, for the fixtures `user` and `shared`."""

import subprocess

GROUP, ANN, BOB, EVE = 47000, 47001, 47002, 47003


def can_read(settings, path):
    return settings["launch"](["cat", path], executable="cat", stdout=subprocess.DEVNULL).wait() == 0
