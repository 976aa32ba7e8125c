"""Has a child of a recorded program report its models, and then runs the user's own such file."""

import os
import sys
from contextlib import suppress
from importlib import import_module

sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]  # noqa: PTH120
with suppress(ImportError):  # The child may run in an environment without tracediff.
    import_module("tracediff.capture.children").report_runs()

_this = sys.modules.pop(__name__)
try:
    import_module(__name__)
except ModuleNotFoundError as error:
    sys.modules[__name__] = _this
    if error.name != __name__:
        raise
