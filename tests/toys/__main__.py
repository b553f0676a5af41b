"""The `berth` command, after one registration for each toy."""

from berth.backends import BACKENDS, Registration
from berth.cli import main
from berth.model.families import FAMILIES
from berth.tasks import TASKS
from tests.toys.family import Albert
from tests.toys.task import Margin

FAMILIES["albert"] = Albert
TASKS["margin"] = Margin
BACKENDS["numpy"] = Registration(cpu="tests.toys.backend:NumpyBackend")

main()
