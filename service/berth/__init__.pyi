from berth.errors import BerthError
from berth.library.exporting import export
from berth.library.model import Model, load
from berth.training.train import train

__version__: str

__all__ = ["BerthError", "Model", "__version__", "export", "load", "train"]
