"""The flags of every command that listens."""

import os
from typing import Annotated

import msgspec
import typer

from shunter._core import InvalidInput

API_KEY_VARIABLE = "SHUNTER_API_KEY"
CLUSTER_SECRET_VARIABLE = "SHUNTER_CLUSTER_SECRET"

Host = Annotated[str, typer.Option(help="The address to listen on.")]
Port = Annotated[int, typer.Option(help="0 takes any free port.")]
ApiKey = Annotated[
    list[str] | None,
    typer.Option(help=f"A bearer token for clients; may repeat. Or set {API_KEY_VARIABLE}, a key a line."),
]
AllowedOrigins = Annotated[
    list[str] | None,
    typer.Option(help="An origin whose pages may call the API (CORS), or a JSON list; may repeat. * is any."),
]
ClusterSecret = Annotated[
    str | None,
    typer.Option(help=f"Closes a server to other nodes and routers. Or set {CLUSTER_SECRET_VARIABLE}."),
]
ShutdownTimeout = Annotated[
    float, typer.Option(help="Seconds that requests in flight get to finish after SIGTERM or Ctrl-C.")
]
ApiServerCount = Annotated[
    int | None,
    typer.Option(
        "--api-server-count", "-asc", help="Processes that share the port. By default, chosen for the cores."
    ),
]
MetricsPrefix = Annotated[str, typer.Option(help="Begins each metric's name. vLLM's dashboards want `vllm`.")]


def read_api_keys(flags: list[str] | None) -> list[str]:
    # A server that moves from vLLM with its environment must not lose its key.
    only_vllms = API_KEY_VARIABLE not in os.environ and os.environ.get("VLLM_API_KEY")
    variable = "VLLM_API_KEY" if only_vllms else API_KEY_VARIABLE
    given = [_read_secret(flag, "API key", "--api-key", variable) for flag in flags or (None,)]
    return [line.strip() for text in given for line in (text or "").split("\n") if line.strip()]


def read_origins(flags: list[str] | None) -> list[str]:
    from shunter.http.cors import normalize_origins  # The other commands must not wait for aiohttp.

    origins: list[str] = []
    for flag in flags or ():
        try:
            origins += msgspec.json.decode(flag, type=list[str]) if flag.lstrip().startswith("[") else [flag]
        except (msgspec.DecodeError, UnicodeError) as error:
            raise InvalidInput(f"--allowed-origins is not a JSON list of strings: {error}") from error
    return normalize_origins(origins)


def read_cluster_secret(flag: str | None) -> str | None:
    secret = _read_secret(flag, "cluster secret", "--cluster-secret", CLUSTER_SECRET_VARIABLE)
    if secret is not None and not secret.isprintable():
        raise InvalidInput("the cluster secret goes in an HTTP header, so it must be one line of text")
    return secret


def _read_secret(given: str | None, name: str, flag: str, variable: str) -> str | None:
    secret = os.environ.get(variable) if given is None else given
    if secret is None:
        return None
    if not secret.strip():
        # The usual cause is an unset shell variable, and serving without a secret is not what was meant.
        raise InvalidInput(f"the {name} is empty; to serve without one, omit {flag} and {variable}")
    return secret.strip()
