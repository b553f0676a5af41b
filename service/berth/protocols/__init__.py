"""An adapter for each API. Sockets, API keys and ASGI belong to `server/`."""
