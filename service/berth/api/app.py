"""Puts the routes together."""

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline
from starlette.types import ASGIApp

from berth import __version__
from berth.api.auth import RequireKey
from berth.api.compat.routes import compat_routes
from berth.api.endpoints import Gateway
from berth.api.errors import add_error_handlers
from berth.api.oip.rest import oip_routes
from berth.api.openapi import complete_schema
from berth.api.playground import add_playground
from berth.api.predict import Shortcut, add_predict_routes
from berth.api.routes import add_routes, add_to_schema
from berth.api.status import add_status_routes
from berth.api.tracing import Traced


def create_app(gateway: Gateway) -> ASGIApp:
    # FastAPIOffline serves the assets of /docs itself, where FastAPI would use a CDN.
    app: FastAPI = FastAPIOffline(
        title="Berth",
        summary="A server for BERT-family encoders.",
        version=__version__,
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},
        generate_unique_id_function=lambda route: route.name,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    add_error_handlers(app)
    predictions = add_predict_routes(app, gateway)
    add_status_routes(app, gateway.engine)
    others = [*oip_routes(gateway), *compat_routes(gateway)]
    add_routes(app, others)
    add_playground(app)
    add_to_schema(app, others)
    complete_schema(app, needs_key=gateway.keys.are_required)
    routes: ASGIApp = Shortcut(app, predictions)
    if gateway.keys.are_required:
        routes = RequireKey(routes, gateway.keys, gateway.engine.metrics)
    return Traced(routes)
