"""Turns an encoded block into a decoded one."""
