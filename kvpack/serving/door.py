"""Who is let in, and to which packs. A request passes here before its body is read."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from fastapi import Request

from kvpack.packs.library import Library
from kvpack.serving.access import Caller, Keys
from kvpack.serving.names import Names
from kvpack.serving.requests import RefusalError


class Door:
    """Once the server runs, only the thread that serves HTTP uses it."""

    def __init__(
        self,
        keys: Callable[[], Keys | None],
        library: Library,
        root: Path,
        hosts: set[str] | None,
        origins: Sequence[str],
    ) -> None:
        """hosts are the only names that a request may be addressed to, where nothing else guards the server."""
        self.origins, self._keys, self._library, self._root, self._hosts = origins, keys, library, root, hosts
        self._names: dict[tuple[str, ...], Names] = {}

    def keys(self) -> Keys:
        if (keys := self._keys()) is None:
            raise RefusalError(503, "keys_unusable", "The server cannot read its keys. Its log has the cause.")
        return keys

    def names_of(self, caller: Caller, keys: Keys) -> Names:
        """Each set of folders has a library of its own, so that not even a score depends on what it may not read."""
        if caller.folders not in self._names:
            in_use = {each.folders for each in keys.callers}
            self._names = {folders: names for folders, names in self._names.items() if folders in in_use}
            folders = (self._root / folder for folder in caller.folders)
            library = self._library if caller.reads_everything else self._library.within(*folders)
            self._names[caller.folders] = Names(library, self._root)
        return self._names[caller.folders]

    async def admit(self, request: Request) -> None:
        keys, state = self.keys(), request.state
        if (caller := keys.caller_of(request.headers.get("authorization", ""))) is None:
            raise RefusalError(401, "invalid_api_key", "Send the server's API key, as: Authorization: Bearer KEY")
        if not keys.are_needed:
            self._keep_pages_out(request)
        state.caller, state.names, state.record["key"] = caller, self.names_of(caller, keys), caller.name
        state.is_shared = len(keys.callers) > 1

    def _keep_pages_out(self, request: Request) -> None:
        """A browser sends any page's request. The page cannot read the reply, but can tell how long it took."""
        headers, host = request.headers, request.headers.get("host", "").lower()
        # A web page can point a name of its own at loopback, and would then read the packs as its own origin.
        if self._hosts is not None and re.sub(r":\d+$", "", host).strip("[]") not in self._hosts:
            raise RefusalError(403, "unknown_host", "Without --api-key, this server answers only as localhost.")
        origin, site = headers.get("origin"), headers.get("sec-fetch-site")
        if origin is None:  # A GET for an image or a script has none, but says whether another site asks.
            is_welcome = site in (None, "none")
        else:
            is_welcome = "*" in self.origins or origin in self.origins or origin.partition("://")[2] == host
        if not (is_welcome or site == "same-origin"):
            message = "Without --api-key, this server answers no other site's pages. Name the site with --cors."
            raise RefusalError(403, "unknown_origin", message)
        # Before it sends JSON to another origin, a browser asks that server. It does not for a form or plain text.
        kind = headers.get("content-type", "").partition(";")[0].strip().lower()
        if request.method == "POST" and kind != "application/json":
            raise RefusalError(415, "not_json", "Send the body as JSON, with: Content-Type: application/json")
