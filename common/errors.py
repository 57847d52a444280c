"""The error for faults that the user can mend."""


class HloserveError(ValueError):
    """Bad input. The message names the thing, its value and the way out, and needs no traceback."""


class ContextLengthError(HloserveError):
    """A request does not fit the model's context. Clients shorten the prompt, and try again."""

    def __init__(self, message: str, max_model_len: int = 0) -> None:
        super().__init__(message)
        self.max_model_len = max_model_len


def too_long(
    excess: str, max_model_len: int, way_out: str = "shorten it or raise --max_model_len"
) -> ContextLengthError:
    message = f"{excess}, but max_model_len is {max_model_len:,}; {way_out}"
    return ContextLengthError(message, max_model_len)
