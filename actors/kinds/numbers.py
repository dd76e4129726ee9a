"""A number or an array that is passed on as it is."""

from actors.kinds.base import Kind


class Numbers(Kind):
    name = "numbers"
