"""`bathyal report`: render run logs as one HTML page, without importing torch."""
