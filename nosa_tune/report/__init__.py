"""Everything that renders: reports, listings and tables."""
