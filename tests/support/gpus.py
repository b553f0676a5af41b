from berth.backends.nvidia import gpu_name
from berth.errors import BerthError


def why_no_gpu():
    try:
        gpu_name(0)
    except BerthError as error:
        return str(error)
    return ""
