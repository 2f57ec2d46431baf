"""The error that a user can put right."""


class UserError(ValueError):
    """A mistake in a user's files or options. Its message names the file, the cause and the remedy."""
