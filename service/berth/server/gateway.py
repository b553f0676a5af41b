"""What the HTTP and gRPC listeners share."""

from collections import Counter
from functools import lru_cache, partial

from berth.engine.admission import PendingBytes
from berth.engine.engine import Engine
from berth.engine.restricted import RestrictedEngine
from berth.engine.trace import Trace
from berth.errors import BodyTooLargeError, UnauthorizedError
from berth.protocols.bodies import JsonParser
from berth.server.keys import Keys
from berth.server.settings import GatewaySettings
from berth.server.tracing import open_spans

_MOST_CACHED_ENGINES = 4096
# One spare connection is reserved for this many of `--max-connections`.
_CONNECTIONS_PER_SPARE = 10


class ConnectionReserve:
    """Lets an API key with few requests in progress go past `--max-connections`.

    Otherwise one key's waiting requests could hold every connection, and shut the other keys out.
    """

    def __init__(self, size: int) -> None:
        self._free = size
        self._in_progress: Counter[str] = Counter()

    def enter(self, key_name: str, *, is_surplus: bool) -> bool:
        """Counts a request until `leave`. False if it is past the limit and its key's share."""
        if is_surplus and self._in_progress[key_name] >= self._free:
            return False
        self._in_progress[key_name] += 1
        self._free -= is_surplus
        return True

    def leave(self, key_name: str, *, is_surplus: bool) -> None:
        self._in_progress[key_name] -= 1
        self._free += is_surplus


class Gateway:
    """The engine, and what stands before it: API keys, the limits on bodies, and tracing."""

    def __init__(self, engine: Engine, settings: GatewaySettings) -> None:
        self.engine, self.settings = engine, settings
        self.parser = JsonParser(settings.max_json_depth, engine.settings.limits.max_inputs)
        self.bodies = PendingBytes(
            "requests in progress",
            settings.max_pending_bytes,
            "--max-pending-bytes",
            self.check_body_size,
            engine.peers.body_bytes,
        )
        self.keys = Keys(settings.api_key, settings.api_key_file, engine.metrics)
        self.keyless_engine = RestrictedEngine(engine, "", ()) if self.keys.are_required else engine
        """The engine for a request until its key is checked. It has no models if keys are set."""
        self._restricted = lru_cache(_MOST_CACHED_ENGINES)(partial(RestrictedEngine, engine))
        spares = -(-settings.max_connections // (_CONNECTIONS_PER_SPARE * settings.workers))
        self.reserve = ConnectionReserve(spares)
        self.spans = open_spans()

    def close(self) -> None:
        self.keys.close()
        if self.spans:
            self.spans.close()

    def check_body_size(self, size: int) -> None:
        if size > (limit := self.settings.max_body_bytes):
            raise BodyTooLargeError(
                f"the body is over the limit of {limit} bytes (--max-body-bytes)"
            )

    def identify(self, authorization: bytes, trace: Trace) -> Engine | None:
        """The engine as the request's API key sees it, or None for an invalid key.

        The key's name is recorded in `trace`.
        """
        if (grant := self.keys.grant_of_bearer(authorization)) is None:
            return None
        trace.key_name = grant.name
        return self._restricted(grant.name, grant.patterns) if grant.is_restricted else self.engine

    def unauthorized(self, trace: Trace) -> UnauthorizedError:
        """Count a request that has no valid API key, and return its error."""
        self.engine.metrics.count(trace, UnauthorizedError.code)
        return UnauthorizedError("the API key is missing or wrong. Send Authorization: Bearer KEY.")
