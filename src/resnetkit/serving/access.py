"""Who may use the server: whoever has its token, this machine's own user, or anyone."""

import ipaddress
import os
import secrets
from dataclasses import dataclass, replace
from typing import Self

from resnetkit.core.errors import ResnetkitError
from resnetkit.core.progress import Reporter

TOKEN_VARIABLE = "RESNETKIT_TOKEN"
TOKEN_BYTES = 24


@dataclass(frozen=True)
class Access:
    token: str | None = None
    open_to_all: bool = False

    @classmethod
    def requested(cls, token: str | None, open_to_all: bool) -> Self:
        """Check the user's options. The token comes from the environment if none is given."""
        if token is None:
            token = os.environ.get(TOKEN_VARIABLE)
        if token is None:
            return cls(None, open_to_all)
        if not (token and token.isascii() and token.isprintable() and " " not in token):
            raise ResnetkitError(
                f"The token, from --token or {TOKEN_VARIABLE}, must be ASCII without spaces, and not empty."
            )
        if open_to_all:
            raise ResnetkitError(
                f"Give either --open-to-all or a token, from --token or {TOKEN_VARIABLE}, not both."
            )
        return cls(token)

    @property
    def local_only(self) -> bool:
        """Whether to refuse other host names and other sites' pages.

        With a token there is no need, since those pages do not have it. A proxy can then pass its own name on.
        """
        return self.token is None and not self.open_to_all

    def at(self, address: str, reporter: Reporter) -> Self:
        """The access to a server that listens on `address`. If other machines can reach that, a token is made."""
        if not self.local_only or ipaddress.ip_address(address).is_loopback:
            return self
        if reporter.callback is None:
            raise ResnetkitError(
                f"Other machines can reach {address}, and without progress= a new token cannot be shown. "
                f"Give token= or set {TOKEN_VARIABLE}, or give open_to_all=True."
            )
        token = secrets.token_hex(TOKEN_BYTES)
        reporter.note(
            f"Other machines can reach this address, so requests need a token. {TOKEN_VARIABLE} sets one that lasts, "
            f"and --open-to-all does without. Until the server stops, the token is {token}"
        )
        return replace(self, token=token)
