"""The transforms. Each is a dataclass, so that its ``repr`` shows every option."""
