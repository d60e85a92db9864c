"""nosa-tune inside other libraries. Each module here needs its library installed."""
