from tests.capture.conftest import record, run_script

__all__ = ["record", "run_script"]
