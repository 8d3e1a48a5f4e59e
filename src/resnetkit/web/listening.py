"""The socket that a server listens on."""

import socket

from resnetkit.core.errors import ResnetkitError


def listen(host: str, port: int, flags: str = "--host or --port") -> socket.socket:
    """`flags` are those with which the command's user can choose another address."""
    if not host:
        raise ResnetkitError("--host must name an address, and is empty.")
    if not 0 <= port < 2**16:
        raise ResnetkitError(f"--port must be from 0 to 65535, not {port}.")
    try:
        family, _, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        bound = socket.create_server(address[:2], family=family).detach()
        return socket.socket(
            family, socket.SOCK_STREAM, protocol, bound
        )  # asyncio sets TCP_NODELAY only if told TCP
    except (OSError, UnicodeError) as error:
        raise ResnetkitError(
            f"Cannot listen on {host}, port {port}: {error}. Give another {flags}."
        ) from error
