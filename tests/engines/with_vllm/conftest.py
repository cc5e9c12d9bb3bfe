import importlib.util
import os

from tests.engines.with_vllm.engine import VARIABLES

if importlib.util.find_spec("vllm"):
    os.environ.update(VARIABLES)
else:
    collect_ignore_glob = ["test_*.py"]
