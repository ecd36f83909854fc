"""Replicas' URLs, as an operator writes them in flags and files."""

import codecs
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

import msgspec

from shunter._core import InvalidInput

Role = Literal["prefill", "decode"]
ROLES: tuple[Role, ...] = ("prefill", "decode")
DNS_SCHEME = "dns+http"
DEFAULT_PORTS = {"http": 80, "https": 443, DNS_SCHEME: 80}


class Address(NamedTuple):
    role: Role
    scheme: str
    host: str
    port: int

    @property
    def url(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}"


class _ReplicasFile(msgspec.Struct, forbid_unknown_fields=True):
    prefill: list[str] = []
    decode: list[str] = []


def parse_address(role: Role, url: str) -> Address:
    if "@" in url:
        # The message does not quote the URL, which may hold a password.
        raise InvalidInput(f"a {role} URL has a user name or password in it; use --cluster-secret")
    problem = f"the {role} URL {url!r} must look like http://HOST:PORT or {DNS_SCHEME}://NAME:PORT"
    try:
        parts = urlsplit(url.strip())
        port = parts.port
        host = (parts.hostname or "").encode("idna").decode()
    except ValueError as error:
        raise InvalidInput(f"{problem}: {error}") from error
    has_more = parts.path.rstrip("/") not in ("", "/v1") or parts.query or parts.fragment
    if parts.scheme not in DEFAULT_PORTS or not host or " " in host or port == 0 or has_more:
        raise InvalidInput(problem)
    return Address(role, parts.scheme, host, port or DEFAULT_PORTS[parts.scheme])


def read_replicas_file(path: Path) -> list[Address]:
    try:
        listed = msgspec.json.decode(path.read_bytes().removeprefix(codecs.BOM_UTF8), type=_ReplicasFile)
        return [parse_address(role, url) for role in ROLES for url in getattr(listed, role)]
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from error
    except InvalidInput as error:
        raise InvalidInput(f"{path}: {error}") from error
    except (msgspec.DecodeError, UnicodeError) as error:
        shape = '{"prefill": [URL, ...], "decode": [URL, ...]}'
        raise InvalidInput(f"{path} must be JSON like {shape}: {error}") from error
