"""Every error that a user is meant to see, with the status and code that transports report."""

from pydantic import ValidationError


class BerthError(Exception):
    """The message names the cause and, where there is one, the mend."""

    status = 500
    code = "internal_error"


class InvalidJsonError(BerthError):
    status = 400
    code = "invalid_json"


class UnauthorizedError(BerthError):
    status = 401
    code = "unauthorized"


class ModelNotFoundError(BerthError):
    status = 404
    code = "model_not_found"


class SlowClientError(BerthError):
    status = 408
    code = "slow_client"

    @classmethod
    def after(cls, seconds: float) -> "SlowClientError":
        return cls(f"the request did not arrive within the limit of {seconds:g} s (--read-timeout)")


class BodyTooLargeError(BerthError):
    status = 413
    code = "body_too_large"


class InvalidRequestError(BerthError):
    status = 422
    code = "invalid_request"


class WrongTaskError(InvalidRequestError):
    code = "wrong_task"


class LimitExceededError(InvalidRequestError):
    code = "limit_exceeded"


class OverloadedError(BerthError):
    status = 429
    code = "overloaded"

    def __init__(self, message: str, retry_after: int) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class HeadersTooLargeError(BerthError):
    status = 431
    code = "headers_too_large"


class ModelFailedError(BerthError):
    status = 500
    code = "model_failed"


class NotReadyError(BerthError):
    status = 503
    code = "not_ready"


class BackendAwayError(NotReadyError):
    code = "backend_away"


class ClientLeftError(BerthError):
    status = 499
    code = "cancelled"


class DeadlineExceededError(BerthError):
    status = 504
    code = "deadline_exceeded"


_PLAIN_WORDS = {
    "extra_forbidden": "unknown field",
    "model_type": "must be an object",
    "string_unicode": "not valid Unicode: it holds half of a surrogate pair",
}


def unexpected(error: Exception) -> BerthError:
    return BerthError(f"Berth failed with {type(error).__name__}. See its log.")


def describe_invalid(error: ValidationError) -> str:
    """Say where the first fault is and what it is, without repeating the user's text."""
    fault = error.errors(include_url=False, include_input=False)[0]
    steps = (f"[{step}]" if isinstance(step, int) else f".{clip(step)}" for step in fault["loc"])
    where = "".join(steps).removeprefix(".")
    what = _PLAIN_WORDS.get(fault["type"], fault["msg"].removeprefix("Value error, "))
    return f"{where}: {what}" if where else what


def clip(text: str, length: int = 80) -> str:
    """Shorten a user's word for use in a message."""
    return text if len(text) <= length else f"{text[:length]}..."


def first_line(error: BaseException) -> str:
    """A library's error, short enough to stand inside one of ours."""
    return clip(str(error).strip().partition("\n")[0], 300) or type(error).__name__
