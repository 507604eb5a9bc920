"""The package's one exception."""


class Error(Exception):
    """A failure that the library reports.

    `code` names it, as "timed_out" or "peer_lost" do, and `detail` gives the cause and the remedy.
    `outcome` says what an operation did at the peer: "not_delivered", so that it is safe to repeat;
    "unknown"; or "delivered", if it failed in its handler. It is "none" for other errors.

    A call's handler raises `Error(text, application_code=N)` to fail the call on purpose.
    """

    __module__ = "railyard"

    def __init__(
        self,
        detail: str,
        code: str = "application",
        outcome: str = "none",
        application_code: int = 0,
    ) -> None:
        super().__init__(detail, code, outcome, application_code)
        self.detail = detail
        self.code = code
        self.outcome = outcome
        self.application_code = application_code

    def __str__(self) -> str:
        outcome = "" if self.outcome == "none" else f", outcome {self.outcome}"
        return f"{self.detail} ({self.code}{outcome})"
