"""The error that users are meant to see."""


class TorchDoctorError(Exception):
    """The job could not be done. `hints` say what to do instead, one line each."""

    def __init__(self, message: str, *hints: str) -> None:
        super().__init__(message)
        self.message = message
        self.hints = hints
