"""Which release of an artifact action a step asks for, since the early ones behave differently."""

import re

Version = tuple[int, int]

_NEWEST = 999
# Workflows also pin commits. These are the releases up to the last change in behaviour.
_COMMITS: dict[Version, str] = {
    # upload-artifact
    (3, 1): "6673cd052c 3cea537223 83fd05a356 0b7f8abb15 a8a3f3ad30",
    (3, 2): "9ee08a3b00 672174a5ba ff15f0306b c24449f33c",
    (4, 0): "c7d193f32e 1eb3cb2b3e 694cdabd8b 26f96dfa69 5d5d22a312 1746f4ab65 65462800fd "
    "0b2256b8c0 89ef406dd8 834a144ee9",
    # download-artifact
    (3, 0): "fb598a63ae 9782bd6a98 9bc31d5ccc a9bc5e6ef2 ad191675b4",
    (4, 3): "7a1cd3216c f44cd7b40b 6b208ae046 eaceaf801f 87c55149d9 c850b930e6 8caf195ad4 "
    "9c19ed7fe5 65a9edc588 fa0a91b85d cc20338598 b14cf4c926 95815c38cf d3f86a106a",
}


def version_of(ref: str) -> Version:
    """A tag that moves, such as `v4`, is the newest of its line. An unknown ref is the newest."""
    if tag := re.fullmatch(r"v?([0-9]{1,3})(?:\.([0-9]{1,3}))?(?:[.-].*)?", ref):
        return int(tag[1]), int(tag[2] or _NEWEST)
    pinned = (version for version, known in _COMMITS.items() if ref[:10].lower() in known.split())
    return next(pinned, (_NEWEST, _NEWEST))
