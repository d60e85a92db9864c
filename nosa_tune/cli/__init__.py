"""The `nosa-tune` command."""
