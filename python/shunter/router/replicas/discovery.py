"""Service discovery: lists the replicas from flags, a file and DNS."""

import asyncio
import logging
import socket

from shunter._core import InvalidInput
from shunter.router.options import RouterOptions
from shunter.router.replicas.addresses import DNS_SCHEME, ROLES, Address, parse_address, read_replicas_file

LOOKUP_SECONDS = 5
NO_SUCH_NAME = (socket.EAI_NONAME, socket.EAI_NODATA)

log = logging.getLogger(__name__)


class Discovery:
    """A source that fails keeps its last list, and its problem is logged once."""

    def __init__(self, options: RouterOptions) -> None:
        """Raises InvalidInput if a URL or the file is malformed, or a role has no source."""
        self._file = options.replicas_file
        self._from_flags = [parse_address(role, url) for role in ROLES for url in getattr(options, role)]
        self._from_file = read_replicas_file(self._file) if self._file else []
        self._resolved: dict[Address, list[Address]] = {}
        self._problems: dict[object, str] = {}
        self.is_fixed = not self._file and all(one.scheme != DNS_SCHEME for one in self._from_flags)
        for role in ROLES:
            if not self._file and not getattr(options, role):
                raise InvalidInput(f"there is no {role} replica; give --{role} URL or --replicas-file FILE")

    async def discover(self) -> list[Address]:
        await self._reread()
        listed = list(dict.fromkeys(self._from_flags + self._from_file))
        names = [one for one in listed if one.scheme == DNS_SCHEME]
        self._resolved = dict(zip(names, await asyncio.gather(*map(self._resolve, names)), strict=True))
        return [address for one in listed for address in self._resolved.get(one, [one])]

    async def _reread(self) -> None:
        if self._file is None:
            return
        try:
            async with asyncio.timeout(LOOKUP_SECONDS):
                self._from_file = await asyncio.to_thread(read_replicas_file, self._file)
            self._problems.pop(self._file, None)
        except (InvalidInput, TimeoutError) as error:
            cause = str(error) or f"reading {self._file} took over {LOOKUP_SECONDS} s"
            self._warn(self._file, f"Keeping the last list of replicas: {cause}")

    async def _resolve(self, name: Address) -> list[Address]:
        try:
            async with asyncio.timeout(LOOKUP_SECONDS):
                found = await asyncio.get_running_loop().getaddrinfo(
                    name.host, name.port, type=socket.SOCK_STREAM
                )
        except OSError as error:
            if isinstance(error, socket.gaierror) and error.errno in NO_SUCH_NAME:
                self._warn(name, f"{name.host} has no address")
                return []
            cause = error.strerror or f"no answer within {LOOKUP_SECONDS} s"
            self._warn(name, f"Keeping the last addresses of {name.host}: {cause}")
            return self._resolved.get(name, [])
        self._problems.pop(name, None)
        return sorted({name._replace(scheme="http", host=str(place[0])) for *_, place in found})

    def _warn(self, source: object, problem: str) -> None:
        if self._problems.get(source) != problem:
            self._problems[source] = problem
            log.warning("%s", problem)
