import contextlib
import signal

# It reads the environment once, on import. That must not be while a test has changed it.
import huggingface_hub.constants  # noqa: F401

pytest_plugins = ["tests.harness.costs", "tests.harness.queue"]

with contextlib.suppress(ImportError):  # `make test-gpu` does without it.
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
    )
    settings.load_profile("seeded")

# A shell's background job ignores SIGINT, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
