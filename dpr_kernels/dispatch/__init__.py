"""Which back end and which route a call takes, for both ops. docs/architecture.md follows one call."""
