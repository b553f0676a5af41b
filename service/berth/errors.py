"""Every error that a user is meant to see, with the status and code that transports report."""

from pydantic import ValidationError

_PLAIN_WORDS = {
    "extra_forbidden": "unknown field",
    "model_type": "must be an object",
    "string_unicode": "not valid Unicode: it holds half of a surrogate pair",
}


class BerthError(Exception):
    """An error whose message names the cause and, where there is one, the fix.

    The message reads `field[index]path: reason`. With an `index` and no `field`, the field is
    `inputs`.
    """

    status = 500
    code = "internal_error"
    field: str | None = None
    index: int | None = None

    def __init__(
        self,
        *reason: object,
        field: str | None = None,
        index: int | None = None,
        path: str = "",
        joiner: str = ": ",
    ) -> None:
        """`path` leads further into the field, as `.text` does."""
        super().__init__(*reason)
        self._reason, self._path, self._joiner = super().__str__(), path, joiner
        if field or index is not None:
            self.field, self.index = field or "inputs", index
            field = self.field
        if where := (field or "") + ("" if index is None else f"[{index}]") + path:
            self.args = (f"{where}{joiner}{self._reason}",)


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


class BackendUnavailableError(NotReadyError):
    code = "backend_away"


class ClientLeftError(BerthError):
    status = 499
    code = "cancelled"


class DeadlineExceededError(BerthError):
    status = 504
    code = "deadline_exceeded"


def unexpected(error: Exception) -> BerthError:
    return BerthError(f"Berth failed with {type(error).__name__}. See its log.")


def invalid(error: ValidationError, kind: type[BerthError] = InvalidRequestError) -> BerthError:
    """Convert pydantic's first validation error, without echoing the user's input."""
    fault = error.errors(include_url=False, include_input=False)[0]
    steps = [step if isinstance(step, int) else clip(step) for step in fault["loc"]]
    field = str(steps.pop(0)) if steps and isinstance(steps[0], str) else None
    index = int(steps.pop(0)) if field and steps and isinstance(steps[0], int) else None
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)
    said = str(fault["ctx"]["error"]) if fault["type"] == "value_error" else fault["msg"]
    return kind(_PLAIN_WORDS.get(fault["type"], said), field=field, index=index, path=path)


def moved(error: BerthError, field: str | None, index: int | None) -> BerthError:
    """A copy of `error` that names another field or index."""
    path, joiner = error._path, error._joiner
    return type(error)(error._reason, field=field, index=index, path=path, joiner=joiner)


def under_flag(error: BerthError) -> BerthError:
    return moved(error, error.field and flag_of(error.field), error.index)


def within_field(error: BerthError) -> str:
    """The message without its field and index, for a caller that reports those itself."""
    return f"{error._path.removeprefix('.')}: {error._reason}" if error._path else error._reason


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def clip(text: str, length: int = 80) -> str:
    """Shorten a user's word for use in a message."""
    return text if len(text) <= length else f"{text[:length]}..."


def first_line(error: BaseException) -> str:
    """The first line of a library's error, clipped to fit inside a Berth message."""
    return clip(str(error).strip().partition("\n")[0], 300) or type(error).__name__
