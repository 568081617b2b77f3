"""Counting the work that the engine does besides the call itself."""

import contextlib
import sys
from collections import Counter
from unittest import mock

from lora_fx._call import eager


@contextlib.contextmanager
def counting():
    """How many surveys and audits there have been."""
    counts = Counter()

    def counted(cls):
        return lambda *args: counts.update([cls]) or cls(*args)

    kinds = eager.Survey, eager.Audit
    with (
        mock.patch.object(eager, "Survey", counted(kinds[0])),
        mock.patch.object(eager, "Audit", counted(kinds[1])),
    ):
        yield lambda: (counts[kinds[0]], counts[kinds[1]])


def python_calls(function):
    """How many functions, of Python or of C, it takes to run this one."""
    events = Counter()
    sys.setprofile(lambda _, event, __: events.update([event]))
    try:
        function()
    finally:
        sys.setprofile(None)
    return events["call"] + events["c_call"]
