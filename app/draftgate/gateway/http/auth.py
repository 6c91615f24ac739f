"""Who may call what: keys and browser origins."""

import hmac
from urllib.parse import urlsplit

from starlette.types import ASGIApp, Receive, Scope, Send

from draftgate.config.fields import tenant_name
from draftgate.config.keys import PEER, Keys
from draftgate.config.schema import Tenant
from draftgate.gateway.errors import ApiError
from draftgate.gateway.http.caller import PEER_HEADER, Caller, peer_token
from draftgate.gateway.http.scope import route_path
from draftgate.gateway.relay.routes import CONTROL_PATHS, INFERENCE_PATHS
from draftgate.messages.tenants import TENANT_HEADER
from draftgate.supervisor.fleet import Fleet

# Any other path needs a key, one that does not exist included.
OPEN_PATHS = {
    "/",
    "/live",
    "/health",
    "/ready",
    "/health_generate",
    "/metrics",
    "/version",
    "/ping",
}


class Guard:
    def __init__(
        self, app: ASGIApp, keys: Keys, fleet: Fleet, allowed_origins: tuple[str, ...]
    ) -> None:
        self._app, self._keys, self._fleet, self._origins = app, keys, fleet, allowed_origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        check = self._check_peer if PEER_HEADER in headers else self._check_key
        refusal = self._check_origin(headers) or check(scope, headers)
        await (refusal.response(scope) if refusal else self._app)(scope, receive, send)

    def _check_origin(self, headers: dict[bytes, bytes]) -> ApiError | None:
        """A page may POST anywhere without asking first, and we take any Content-Type."""
        if b"origin" not in headers or "*" in self._origins:
            return None
        origin = headers[b"origin"].decode("latin-1").lower()
        try:
            own = urlsplit(origin).netloc == headers.get(b"host", b"?").decode("latin-1").lower()
        except ValueError:
            own = False
        if own or origin in self._origins:
            return None
        message = "Pages of this origin may not call the server. Add it to allowed_origins."
        return ApiError(403, "origin_not_allowed", message)

    def _check_peer(self, scope: Scope, headers: dict[bytes, bytes]) -> ApiError | None:
        key = self._keys.peer
        if not (key and hmac.compare_digest(headers[PEER_HEADER], peer_token(key))):
            message = f"This is no replica's key. Give every replica the same {PEER}."
            return ApiError(401, "invalid_peer_key", message)
        if route_path(scope) not in INFERENCE_PATHS:
            return ApiError(403, "not_for_peers", "A replica may hand on inference alone.")
        named = headers.get(TENANT_HEADER.encode(), b"").decode("latin-1")
        try:
            tenant = named and tenant_name(named)
        except ValueError as error:
            return ApiError(400, "invalid_request", f"{TENANT_HEADER}: {error}.")
        # Even one with no key here yet must be kept apart from those that have.
        self._keys.api.tenants.add(tenant)
        rules = self._fleet.config.tenants.get(tenant, Tenant())
        scope["state"]["caller"] = Caller(tenant, rules, is_peer=True)
        return None

    def _check_key(self, scope: Scope, headers: dict[bytes, bytes]) -> ApiError | None:
        path, keys = route_path(scope), self._keys
        is_control = path.rstrip("/\n") in CONTROL_PATHS  # As the router would match it.
        admin_route = is_control or path.startswith("/admin/")
        admin_write = is_control or (admin_route and scope["method"] not in ("GET", "HEAD"))
        offered, is_open = _offered_keys(headers), path in OPEN_PATHS
        tenant, guarded = keys.api.tenant_of(offered), keys.api.is_required
        if (admin_route or is_open) and keys.admin.tenant_of(offered):
            caller = Caller(is_admin=True)
        elif tenant and (rules := self._fleet.config.tenants.get(tenant)):
            caller = Caller(tenant, rules)
        else:
            caller = Caller(tenant or "", is_stranger=guarded and not tenant)
        scope["state"]["caller"] = caller
        if caller.is_admin or (not admin_write and (is_open or not caller.is_stranger)):
            return None
        if admin_write and not keys.admin.is_required and not caller.is_stranger:
            message = "Admin writes are off. Start the server with DRAFTGATE_ADMIN_KEY set."
            return ApiError(403, "admin_disabled", message)
        if tenant:
            return ApiError(403, "admin_key_required", "This route needs the admin key.")
        return key_needed("admin" if admin_write else "API")


def key_needed(kind: str) -> ApiError:
    message = f"The {kind} key is missing or wrong. Send it as `Authorization: Bearer KEY`."
    return ApiError(401, "invalid_api_key", message, headers={"WWW-Authenticate": "Bearer"})


def _offered_keys(headers: dict[bytes, bytes]) -> list[bytes]:
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    # Anthropic's clients send x-api-key.
    offered = [token if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")]
    return [key.strip() for key in offered if key.strip()]
