"""Made-up secrets. They are built from parts, so that no file holds one that looks alive."""

import base64
import gzip
import re
import string

import zstandard

ALPHANUMERIC = string.ascii_letters + string.digits


def noise(random, length, letters=ALPHANUMERIC):
    """Like a real key, it has digits here and there."""
    return "".join(random.choice(letters if at % 4 else string.digits) for at in range(length))


def issued(random):
    """One token of each kind that its prefix gives away."""
    lengths = {"hf_": 34, "ghp_": 36, "github_pat_": 82, "glpat-": 20, "sk-": 48, "sk-proj-": 60}
    lengths |= {"xoxb-": 40, "AIza": 35, "wandb_v1_": 77, "npm_": 36, "sk_live_": 24, "eyJ": 90}
    tokens = [prefix + noise(random, length) for prefix, length in lengths.items()]
    return [*tokens, "AKIA" + noise(random, 16, string.ascii_uppercase)]


def unpacked(data):
    """The bytes, and all that is packed in them: by zstd, gzip or base64, or as a ring's text."""
    yield data
    if data.startswith(b"\x28\xb5\x2f\xfd"):
        yield from unpacked(zstandard.ZstdDecompressor().decompressobj().decompress(data))
    elif data.startswith(b"\x1f\x8b"):
        yield from unpacked(gzip.decompress(data))
    elif data.startswith(b"profdrg1"):
        for first in (0, 8):  # a section's header shifts the records by half of one
            yield b"".join(data[at + 1 : at + 8] for at in range(first, len(data), 16))
    elif data.lower().startswith(b"<!doctype"):
        for packed in re.findall(rb"H4sI[\w+/=]+", data):
            yield from unpacked(base64.b64decode(packed))


def contents(*folders):
    """By path, everything in each file below these folders."""
    files = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return {path: b"\n".join(unpacked(path.read_bytes())) for path in files}


def leaks(found, secrets):
    """Any ten characters of a secret count, since a text may have been cut."""
    pieces = {s[at : at + 10].encode(): s for s in secrets for at in range(0, len(s) - 9, 5)}
    return sorted(
        {(str(at), s) for at, data in found.items() for part, s in pieces.items() if part in data}
    )
