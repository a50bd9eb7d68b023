"""The exceptions that reach users as a message and not as a traceback, and the text of such messages."""


class UserError(Exception):
    """A problem that the user can mend. Its text names the file, the place and what would work."""


class StoppedError(Exception):
    """A run was asked to stop before its end, and has saved its work."""

    status = 75  # EX_TEMPFAIL: a job script should try again


def message_of(error: Exception) -> str:
    """Return the text to show for an error. That of an `OSError` starts with its file, and has no number."""
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    return str(error)


def one_line(text: str) -> str:
    """Spell out the line breaks and other invisible characters in a user's text, as Python does."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
