"""Take facts about an engine release from its source. docs/architecture.md says when to run this."""
