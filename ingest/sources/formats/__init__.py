"""One file per format. Each opens what `recognition` has found."""
