"""Running tickets: one executor protocol, its implementations, and how work is sized for them."""
