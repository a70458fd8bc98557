"""Prepared datasets: building, storing, reading, auditing and exporting them."""
