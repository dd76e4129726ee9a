"""Keeps file names, labels and other text from the data from steering a terminal.

Errors, log lines and the output of commands all pass through here.
"""

import logging
import re

# Control characters, those that reverse or break a line, and the bytes of a name that is no UTF-8.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Returns a text on one line, with each unsafe character written as its escape sequence.

    Args:
        text: Any text from the data, such as a file's name.
    """
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def printable_lines(text: str) -> str:
    """Works like `printable`, but keeps the breaks between lines.

    Args:
        text: A message of several lines.
    """
    return "\n".join(map(printable, text.split("\n")))


def _escape_record(record: logging.LogRecord) -> bool:
    if (escaped := printable_lines(message := record.getMessage())) != message:
        record.msg, record.args = escaped, ()
    return True


logging.getLogger("ingest").addFilter(_escape_record)
