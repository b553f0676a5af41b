"""Publishes the tiny models' files again, which is far quicker than exporting them."""

import shutil
import tempfile
from pathlib import Path

from berth.repository import publishing
from berth.repository.layout import Reference, Repository
from tests.support.checkpoints import edit_json


def publish_copy(root, version_folder, wanted="model", *, staged=False):
    with tempfile.TemporaryDirectory() as scratch:
        built = shutil.copytree(version_folder, Path(scratch, "built"))
        edit_json(built / "manifest.json", staged=staged)
        return publishing.publish(Repository(root), Reference.parse(wanted), built).version
