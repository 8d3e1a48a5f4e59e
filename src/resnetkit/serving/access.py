"""Who may use the server: whoever has its token, this machine's own user, or anyone."""

import ipaddress
import os
import secrets
from dataclasses import dataclass, replace
from typing import Self

from fastapi import HTTPException, Request

from resnetkit.core.errors import ResnetkitError
from resnetkit.core.progress import Reporter
from resnetkit.web.guards import require_same_origin

TOKEN_VARIABLE = "RESNETKIT_TOKEN"
TOKEN_BYTES = 24


@dataclass(frozen=True)
class Access:
    token: str | None = None
    open_to_all: bool = False

    @classmethod
    def from_options(cls, token: str | None, open_to_all: bool) -> Self:
        """Check the user's options. The token comes from the environment if none is given."""
        if token is None:
            token = os.environ.get(TOKEN_VARIABLE)
        if token is None:
            return cls(None, open_to_all)
        if not (token and token.isascii() and token.isprintable() and " " not in token):
            raise ResnetkitError(
                f"The token, from --token or {TOKEN_VARIABLE}, must be ASCII without spaces, "
                "and not empty."
            )
        if open_to_all:
            raise ResnetkitError(
                f"Give either --open-to-all or a token, from --token or {TOKEN_VARIABLE}, not both."
            )
        return cls(token)

    @property
    def local_only(self) -> bool:
        """Whether to refuse other host names and other sites' pages.

        With a token there is no need, since those pages do not have it. A proxy can then pass on
        its own host name.
        """
        return self.token is None and not self.open_to_all

    def for_address(self, address: str, reporter: Reporter) -> Self:
        """Return this access, with a new token if other machines could otherwise use `address`."""
        if not self.local_only or ipaddress.ip_address(address).is_loopback:
            return self
        if reporter.callback is None:
            raise ResnetkitError(
                f"Other machines can reach {address}, and without progress= a new token cannot be "
                f"shown. Give token= or set {TOKEN_VARIABLE}, or give open_to_all=True."
            )
        token = secrets.token_hex(TOKEN_BYTES)
        reporter.note(
            f"Other machines can reach this address, so requests need a token. {TOKEN_VARIABLE} "
            "sets one that lasts, and --open-to-all does without. Until the server stops, the "
            f"token is {token}"
        )
        return replace(self, token=token)

    async def check_origin(self, request: Request) -> None:
        """Refuse other host names and other sites' pages, if the server is `local_only`."""
        if not self.local_only:
            return
        try:
            await require_same_origin(request)
        except HTTPException as error:
            remedy = f"To serve through a proxy, set {TOKEN_VARIABLE} or give --open-to-all."
            raise HTTPException(error.status_code, f"{error.detail} {remedy}") from None

    def check_token(self, request: Request) -> None:
        """Refuse a request that lacks the token, if the server has one."""
        if not self.token:
            return
        scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
        sent_token = credentials.strip() if scheme.lower() == "bearer" else ""
        if secrets.compare_digest(sent_token.encode(), self.token.encode()):
            return
        if sent_token:
            detail = "Wrong token."
        else:
            detail = "This server needs its token. Send the header 'Authorization: Bearer TOKEN'."
        raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})
