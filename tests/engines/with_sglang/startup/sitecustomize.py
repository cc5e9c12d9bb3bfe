"""On `PYTHONPATH`, this brings the stand-ins to every process of an engine."""

from tests.engines.with_sglang import absent_packages

absent_packages.stand_in()
