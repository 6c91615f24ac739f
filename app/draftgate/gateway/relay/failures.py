"""The errors that end a request whose engine could not answer it."""

from draftgate.gateway.errors import ApiError, unavailable

# The OpenAI clients would otherwise send a request twice more after a 5xx.
_NO_RETRY = {"X-Should-Retry": "false"}


def shut_down() -> ApiError:
    message = "The server shut down before this request was done. Send it again."
    return unavailable("shutting_down", message, 5)


def out_of_descriptors() -> ApiError:
    message = "The server has no file descriptor left for this request. Try again shortly."
    return unavailable("out_of_descriptors", message, 2)


def cut_short(reason: str = "") -> ApiError:
    why = f" It could not be continued: {reason}." if reason else ""
    message = (
        f"The engine failed or was stopped during this answer, which is incomplete.{why} "
        "Send it again."
    )
    return ApiError(502, "engine_failed", message)


def failed_twice() -> ApiError:
    message = (
        "The engine kept failing while it held this request, which may be the cause. "
        "It was not tried again."
    )
    return ApiError(502, "engine_failed_twice", message, headers=_NO_RETRY)


def quarantined(seconds: float) -> ApiError:
    message = (
        f"The engine kept failing while it held this same request, so it is refused for another "
        f"{seconds:.0f} s (quarantine_seconds). Change the request, or send it after that."
    )
    return ApiError(400, "request_quarantined", message, headers=_NO_RETRY)


def not_taken(reason: str) -> ApiError:
    """For the replica that has offered a request, and then keeps it."""
    return ApiError(409, "not_taken", f"This replica does not take the request: {reason}.")
