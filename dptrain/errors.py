"""The one exception that reaches users as a message and not as a traceback."""


class UserError(Exception):
    """A problem that the user can mend. Its text names the file, the place and what would work."""
