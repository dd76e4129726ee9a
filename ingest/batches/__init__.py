"""From a decoded block to the batch that the user gets, written once for every array library."""
