"""Where a job runs: its device, its precision, its rank and the collectives between ranks."""
