from tests.machines import process  # noqa: F401
