"""The exceptions that reach users as a message and not as a traceback."""


class UserError(Exception):
    """A problem that the user can mend. Its text names the file, the place and what would work."""


class StoppedError(Exception):
    """A run was asked to stop before its end, and has saved its work."""

    status = 75  # EX_TEMPFAIL: a job script should try again


def message_of(error: Exception) -> str:
    return (
        f"{error.filename}: {error.strerror}."
        if isinstance(error, OSError) and error.filename
        else str(error)
    )
