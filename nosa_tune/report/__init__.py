"""Everything that renders."""
