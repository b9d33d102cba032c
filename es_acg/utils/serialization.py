"""JSON, base64 and content hashes."""

import hashlib
import json
import re
from typing import Any

import msgspec
import pybase64

_POSITIVE_EXPONENT = re.compile(rb"e\d\d\d?(?=[,\]}]|$)")
_STRING_OR_POSITIVE_EXPONENT = re.compile(rb'"(?:[^"\\]|\\.)*+"|e(?=\d)')


def encode_json(value: Any, *, sort_keys: bool = False) -> bytes:
    """Serialize `value` as UTF-8 JSON, with the keys of objects in order if `sort_keys` is set."""
    try:
        return msgspec.json.encode(value, order="sorted" if sort_keys else None)
    except UnicodeEncodeError:  # An engine stores lone surrogates, which only the standard library escapes.
        return json.dumps(value, sort_keys=sort_keys).encode()


def decode_json(data: bytes | str) -> Any:
    """Parse the JSON in `data`. Integers of any size stay exact.

    Raises:
        ValueError: `data` is not valid JSON.
    """
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError:  # An engine returns lone surrogates, which only the standard library accepts.
        return json.loads(data)


def encode_base64(data: bytes) -> str:
    """Encode `data` as base64."""
    return pybase64.b64encode_as_string(data)


def decode_base64(text: str) -> bytes:
    """Decode the base64 in `text`, whose padding an engine may have omitted.

    Raises:
        binascii.Error: `text` is not valid base64.
    """
    return pybase64.b64decode(text + "=" * (-len(text) % 4), validate=True)


def compute_digest(value: Any) -> str:
    """Return 32 hexadecimal digits of the SHA-256 of `value`, which is bytes or a JSON value.

    Digests are stored, and serve as document ids, so the result for a given value must never change. A JSON value is
    hashed in its compact form, with sorted keys and signed exponents (`1e+16`).
    """
    if not isinstance(value, bytes):
        value = encode_json(value, sort_keys=True)
        if _POSITIVE_EXPONENT.search(value):
            value = _STRING_OR_POSITIVE_EXPONENT.sub(lambda match: b"e+" if match[0] == b"e" else match[0], value)
    return hashlib.sha256(value).hexdigest()[:32]
