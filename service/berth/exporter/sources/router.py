"""sentence-transformers' Router, which sends queries and documents through different modules."""

import re
from pathlib import Path

from pydantic import BaseModel

from berth.errors import BerthError
from berth.exporter.sources.json_files import read_json
from berth.exporter.sources.sentence_config import (
    ROUTERS,
    Exact,
    ListedModule,
    listed_modules,
    unusual_folder,
)
from berth.repository.prompts import DOCUMENT, QUERY, side_of

ROUTER_CONFIG = "router_config.json"


class _Parameters(Exact):
    default_route: str | None = None
    allow_empty_key: bool = True
    route_mappings: dict[str, str] | None = None
    """Each key is a task and a modality, as Python prints a tuple."""


class Router(BaseModel):
    types: dict[str, str]
    """Each module's class, by the name of its folder."""
    structure: dict[str, list[str]]
    parameters: _Parameters = _Parameters()

    def modules(self, own: ListedModule) -> dict[str, list[ListedModule]]:
        """Returns each route's modules. `own` is the Router's entry in modules.json."""
        return {
            route: [ListedModule(path=str(Path(own.path, n)), type=self.types[n]) for n in names]
            for route, names in self.structure.items()
        }

    def routes_by_type(self) -> dict[str, str]:
        """The route of each `input_type` that has one. The type "" is that of a plain text."""
        types = dict.fromkeys([QUERY[0], DOCUMENT[0], *self.structure, ""])
        return {name: route for name in types if (route := self._route_of(name or None))}

    def _route_of(self, task: str | None) -> str | None:
        mappings = self.parameters.route_mappings or {}
        keys = ((task, "text"), (task, None), (None, "text"), (None, None))
        wanted = [*(mappings.get(str(key)) for key in keys), task, "text"]
        if task:  # An older Asym may call the documents' route `passage`.
            wanted += [name for name in self.structure if side_of(name) == task]
        else:  # Where sentence-transformers has no default, a plain text is a document.
            documents = None if self.parameters.allow_empty_key else self._route_of(DOCUMENT[0])
            wanted += [self.parameters.default_route, documents, *self.structure]
        return next((name for name in wanted if name in self.structure), None)


def read_router(folder: Path, module: ListedModule) -> Router:
    if not re.fullmatch(r"(\d_\w+)?", module.path):
        raise unusual_folder()
    path = folder / module.path / ROUTER_CONFIG
    router = read_json(Router, path if path.exists() else path.with_name("config.json"))
    names = {name for route in router.structure.values() for name in route}
    if not router.structure or names - router.types.keys():
        raise BerthError(f"{path} has no routes, or a module with no type. Save the model again.")
    if not all(re.fullmatch(r"\w[\w.-]*", name) for name in names):
        raise unusual_folder()
    return router


def routed_modules(folder: Path) -> list[ListedModule]:
    """The modules inside the folder's Routers, which modules.json does not list."""
    routers = (module for module in listed_modules(folder) if module.kind in ROUTERS)
    routes = (route for own in routers for route in read_router(folder, own).modules(own).values())
    return [module for route in routes for module in route]
