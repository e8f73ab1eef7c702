"""Plans, findings and timings, as users see them."""
