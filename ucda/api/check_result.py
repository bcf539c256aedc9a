"""The result of one check of `ucda check`."""

from collections.abc import Callable
from dataclasses import dataclass

from ucda.clients.node.connection import ConnectionCheckError
from ucda.common.errors import UserError, format_error


@dataclass(frozen=True)
class CheckResult:
    topic: str
    is_ok: bool
    message: str


def run_check(topic: str, check: Callable[[], str]) -> CheckResult:
    """`check` returns a description of what it found, or raises for a problem."""
    try:
        return CheckResult(topic, True, check())
    except ConnectionCheckError as error:
        return CheckResult(error.topic, False, format_error(error))
    except (UserError, OSError) as error:
        return CheckResult(topic, False, format_error(error))
