import signal

import pytest
from hypothesis import HealthCheck, settings

pytest_plugins = ["fake_drivers.fixtures"]
pytest.register_assert_rewrite("support", "gpu_support", "iree_tools")

# A shell's background job ignores Ctrl-C, and so would the processes that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=150,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
