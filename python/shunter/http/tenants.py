"""Keeps clients' prefix caches apart. A hit would show one client what another has sent."""

import hashlib
from typing import Literal, get_args

import msgspec
from aiohttp import web

# Without --api-key, a gateway in front checks these, and they still tell its clients apart.
CredentialHeader = Literal["Authorization", "X-Api-Key", "Api-Key"]
CREDENTIAL_HEADERS = get_args(CredentialHeader)


def bearer_token(authorization: str) -> str | None:
    scheme, _, token = authorization.partition(" ")
    return token.strip() if scheme.lower() == "bearer" else None


def tenant_of(request: web.Request) -> str:
    """The tenant is a digest of the request's credentials, so it can be passed on where they must not."""
    values = [value for name in CREDENTIAL_HEADERS for value in request.headers.getall(name, ())]
    credentials = sorted({bearer_token(value) or value for value in values})
    return _digest([text.encode(errors="surrogateescape") for text in credentials]).hex()


def cache_salt_for(tenant: str, cache_salt: str | None) -> bytes:
    """Mixes the tenant into the client's `cache_salt`, so that no salt leads into another tenant's cache."""
    return _digest([tenant.encode(errors="surrogateescape"), (cache_salt or "").encode()])


def _digest(parts: list[bytes]) -> bytes:
    """MessagePack frames each part, so moving bytes from one to the next changes the digest."""
    return hashlib.sha256(msgspec.msgpack.encode(parts)).digest()
