"""The errors that end a comparison of two disks."""


class ComparisonError(Exception):
    """The disks cannot be compared, and trying again would not help. The caller sees the message."""


class DamagedError(ComparisonError):
    """A disk has no sound ext4 filesystem."""

    def __init__(self, what: str) -> None:
        super().__init__(f"the filesystem is damaged: {what}")


class TooLargeError(ComparisonError):
    """A comparison has passed one of its limits."""

    def __init__(self, what: str) -> None:
        super().__init__(f"{what}; compare less with `path` or `exclude`")
