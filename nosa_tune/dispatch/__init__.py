"""From stored winners to the plan that a call runs."""
