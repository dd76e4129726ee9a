"""The one way from a ticket to a batch: read, decode, collate and finish."""
