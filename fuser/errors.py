"""The one exception that users catch."""


class FuserError(Exception):
    """A failure, told as its place, its cause and the way forward."""

    def __init__(self, cause: str, *, place: str = "", remedy: str = "") -> None:
        self.cause, self.place, self.remedy = cause, place, remedy
        message = f"{place}: {cause}" if place else cause
        super().__init__(f"{message}\n{remedy}" if remedy else message)


class NotOnePlan(FuserError):
    """A call that no single plan can serve. Nothing has been changed, so it can be handed over."""
